//! JSON as people write it. A refusal gives the cause, the line and the likely fix.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use serde_path_to_error::{Path, Segment};

use super::{ConfigError, schema};

/// Below this likeness, by Jaro and Winkler's measure, a guess misleads more often than it helps.
const ALIKE: f64 = 0.8;

/// What users write as JSON. Its schema gives the advice for a mistake, and the API's description.
pub(crate) trait Body: DeserializeOwned + JsonSchema {}

impl<T: DeserializeOwned + JsonSchema> Body for T {}

/// Parses a whole JSON object. An error names the field, the line and the column.
pub(crate) fn from_json<T: Body>(bytes: &[u8]) -> Result<T, ConfigError> {
    decode(bytes).and_then(parse).map_err(ConfigError::Syntax)
}

/// Parses JSON of any shape.
pub(crate) fn any_json(bytes: &[u8]) -> Result<Value, ConfigError> {
    let parse = |text: &str| match text.trim_ascii_start().starts_with('{') {
        true => parse(text),
        false => serde_json::from_str(text).map_err(|error| malformed(text, &error, false)),
    };
    decode(bytes).and_then(parse).map_err(ConfigError::Syntax)
}

/// The line of one of the object's own keys, unless some key is written with an escape.
pub(super) fn line_of_key(bytes: &[u8], key: &str) -> Option<usize> {
    let text = decode(bytes).ok()?;
    // Borrowed keys point into the text.
    let keys: HashMap<&str, IgnoredAny> = serde_json::from_str(text).ok()?;
    Some(line_after(&text[..keys.get_key_value(key)?.0.as_ptr().addr() - text.as_ptr().addr()]))
}

/// The name that was probably meant.
pub(super) fn nearest<'a>(written: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
    let written = plain(written);
    let rated = names.into_iter().map(|name| (strsim::jaro_winkler(&written, &plain(name)), name));
    rated.filter(|&(likeness, _)| likeness >= ALIKE).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

fn line_after(before: impl AsRef<[u8]>) -> usize {
    before.as_ref().iter().filter(|&&byte| byte == b'\n').count() + 1
}

fn decode(bytes: &[u8]) -> Result<&str, String> {
    let refuse = |at: usize| {
        format!("the text is not UTF-8, from line {} on: save it in that encoding", line_after(&bytes[..at]))
    };
    // UTF-16 without a byte-order mark would pass for UTF-8.
    if bytes.iter().take(4).any(|&byte| byte == 0) {
        return Err(refuse(0));
    }
    let text = str::from_utf8(bytes).map_err(|error| refuse(error.valid_up_to()))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
}

fn parse<T: Body>(text: &str) -> Result<T, String> {
    // serde would take a list for a struct's fields in order.
    let object = text.trim_ascii_start();
    if !object.starts_with('{') {
        let line = line_after(&text[..text.len() - object.len()]);
        return Err(match stray(object) {
            Some((what, fix)) => format!("invalid JSON ({what} at line {line}): {fix}"),
            None => format!("expected a JSON object, which starts with `{{`, at line {line}"),
        });
    }
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| match error.inner() {
        cause if cause.is_data() => format!("{error}{}", advice::<T>(text, error.path()).unwrap_or_default()),
        cause => malformed(text, cause, false),
    })?;
    parser.end().map(|()| value).map_err(|error| malformed(text, &error, true))
}

/// What a value that may be null is otherwise.
fn if_present(schema: &Value) -> &Value {
    schema.get("anyOf").map_or(schema, |alternatives| &alternatives[0])
}

/// For JSON of the wrong shape at `path`, by what the schema has there.
fn advice<T: Body>(text: &str, path: &Path) -> Option<String> {
    let settings = schema::settings().with(|settings| settings.inline_subschemas = true);
    let root = settings.into_generator().into_root_schema_for::<T>();
    // The text may have a further mistake later on.
    let document: Value = serde_json::from_str(text).unwrap_or_default();
    let suggest = |meant| format!("; did you mean `{meant}`?");
    let (mut wanted, mut found) = (root.as_value(), &document);
    for segment in path {
        (wanted, found) = match segment {
            Segment::Seq { index } => (if_present(&wanted["items"]), &found[index]),
            Segment::Map { key } => match wanted["properties"].as_object()? {
                fields if fields.contains_key(key) => (if_present(&fields[key]), &found[key]),
                fields => return nearest(key, fields.keys().map(String::as_str)).map(suggest),
            },
            _ => return None,
        };
    }
    if let Some((names, written)) = wanted["enum"].as_array().zip(found.as_str()) {
        return nearest(written, names.iter().filter_map(Value::as_str)).map(suggest);
    }
    let fix = match wanted["type"].as_str().or(wanted["type"][0].as_str())? {
        "integer" if !found.is_i64() && !found.is_u64() => "a whole number, with no quotes and no unit",
        "boolean" => "true or false, with no quotes",
        "array" => "a list, between `[` and `]`",
        _ => return None,
    };
    Some(format!("; write {fix}"))
}

/// What other formats and word processors have, if `rest` starts with it, and what to do about it.
fn stray(rest: &str) -> Option<(&'static str, &'static str)> {
    match rest.chars().next()? {
        _ if ["//", "/*", "#"].iter().any(|mark| rest.starts_with(mark)) => {
            Some(("a comment", "JSON has none, so remove it"))
        }
        '\'' | '‘' | '’' | '“' | '”' | '„' => Some(("the wrong kind of quote", "use straight double quotes")),
        space if !space.is_ascii() && space.is_whitespace() || ['\u{200b}', '\u{feff}'].contains(&space) => {
            Some(("an invisible character", "replace it with a plain space"))
        }
        _ => None,
    }
}

fn ends_within_quotes(text: &str) -> bool {
    let step = |(is_within, is_escaped): (bool, bool), letter| match letter {
        _ if is_escaped => (is_within, false),
        '"' => (!is_within, false),
        _ => (is_within, is_within && letter == '\\'),
    };
    text.chars().fold((false, false), step).0
}

/// For text that is no JSON, by what stands where the parser has stopped. That may be `after_the_object`.
fn malformed(text: &str, error: &serde_json::Error, after_the_object: bool) -> String {
    let line_start: usize = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
    let (before, rest) = text.split_at(text.floor_char_boundary((line_start + error.column()).saturating_sub(1)));
    let (flaw, previous) = (error.to_string(), before.trim_ascii_end());
    let follows_a_value = !previous.ends_with([':', ',', '{', '['])
        && (!previous.ends_with('"') || previous.lines().last().is_some_and(|line| line.contains(':')));
    let (flaw, fix) = match stray(rest) {
        _ if error.is_eof() => (flaw, "it ends too early, so close each quote, `[` and `{`"),
        _ if ends_within_quotes(before) && rest.starts_with(char::is_control) => {
            (flaw, "close the quotes on the line where they open")
        }
        _ if ends_within_quotes(before) => (flaw, "write a backslash twice"),
        Some((what, fix)) => (format!("{what} at line {} column {}", error.line(), error.column()), fix),
        None if after_the_object => (flaw, "remove what follows the closing `}`"),
        // The parser notices these two only at what follows, which may be lines later.
        None if previous.ends_with(',') && rest.starts_with(['}', ']']) => {
            (format!("trailing comma at line {}", line_after(previous)), "remove it")
        }
        None if follows_a_value && rest.starts_with(['"', '{']) => {
            (format!("no comma after the value at line {}", line_after(previous)), "add one")
        }
        None if before.ends_with(|last: char| last.is_ascii_digit()) => {
            (flaw, "write a number alone, in the unit that the field's name gives")
        }
        None if rest.starts_with(char::is_alphabetic) => {
            (flaw, "put keys and text in double quotes, and write true, false and null in lower case")
        }
        None => (flaw, "correct it there"),
    };
    format!("invalid JSON ({flaw}): {fix}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::MachineConfig;

    const CLEAN: &str = "{\n  \"vcpu_count\": 2,\n  \"mem_size_mib\": 512\n}\n";

    fn refusal(text: impl AsRef<[u8]>) -> String {
        from_json::<MachineConfig>(text.as_ref()).unwrap_err().to_string()
    }

    #[test]
    fn a_mark_and_line_ends_change_nothing() {
        let expected = MachineConfig { vcpu_count: 2, mem_size_mib: 512, ..MachineConfig::default() };
        for text in [CLEAN.into(), format!("\u{feff}{CLEAN}"), format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"))] {
            assert_eq!(from_json::<MachineConfig>(text.as_bytes()).unwrap(), expected);
            assert_eq!(line_of_key(text.as_bytes(), "mem_size_mib"), Some(3));
        }
    }

    #[test]
    fn a_slip_gets_its_cause_its_line_and_its_fix() {
        let cases = [
            ("512\n", "512,\n\n", "trailing comma at line 3", "remove it"),
            ("2,", "2", "no comma after the value at line 2", "add one"),
            ("{", "\n// mine\n{", "a comment at line 2", "remove it"),
            ("2,", "2, // two", "a comment at line 2", "remove it"),
            ("512", "/* half */ 512", "a comment at line 3", "remove it"),
            ("512", "512 # MiB", "a comment at line 3", "remove it"),
            ("}\n", "}\n# end", "a comment at line 5", "remove it"),
            ("\"vcpu_count\"", "'vcpu_count'", "quote at line 2", "straight double"),
            ("\"vcpu_count\"", "“vcpu_count”", "quote at line 2", "straight double"),
            ("\"vcpu_count\"", "vcpu_count", "line 2", "in double quotes"),
            (" 512", "\u{a0}512", "invisible character at line 3", "plain space"),
            ("512", "512M", "line 3", "a number alone"),
            ("512", "\"512M\"", "line 3", "no quotes and no unit"),
            ("512", "1.5", "line 3", "a whole number"),
            ("512", "512, \"smt\": True", "line 3", "lower case"),
            ("512", "512, \"smt\": \"yes\"", "line 3", "true or false"),
            ("512", r#"512, "cpu_template": "C:\x""#, "line 3", "backslash twice"),
            ("512", "512, \"huge_pages\": \"transparent\"", "line 3", "did you mean `Transparent`?"),
            ("vcpu_count", "vcpus", "line 2", "did you mean `vcpu_count`?"),
            ("mem_size_mib", "memSizeMib", "line 3", "did you mean `mem_size_mib`?"),
            ("512", "512, \"cpu_template\": \"None", "line", "close the quotes"),
            ("}", "", "EOF", "ends too early"),
            ("}", "}}", "line 4", "what follows"),
        ];
        for ((clean, slip, cause, fix), line_end) in cases.iter().flat_map(|&case| [(case, "\n"), (case, "\r\n")]) {
            let said = refusal(CLEAN.replace(clean, slip).replace('\n', line_end));
            assert!(said.contains(cause) && said.contains(fix), "{slip:?} got {said:?}");
        }
        assert!(!refusal(CLEAN.replace("vcpu_count", "colour")).contains("did you mean"));
    }

    #[test]
    fn another_encoding_is_named() {
        let wide = |text: &str, order: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(order));
        let marked = format!("\u{feff}{CLEAN}");
        let texts = [wide(&marked, u16::to_le_bytes), wide(&marked, u16::to_be_bytes), wide(CLEAN, u16::to_le_bytes)];
        assert!(texts.iter().all(|text| refusal(text).contains("not UTF-8, from line 1 on")));
        assert!(refusal(b"{\n\n\"caf\xe9\": 1}").contains("not UTF-8, from line 3 on"));
    }
}

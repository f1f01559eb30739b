//! Changes to a JSON document that keep it JSON, and so get past the parser.

use serde_json::{Value, json};

use crate::input::Input;

/// What the formats' enums and addresses look like, and text that is awkward anywhere.
const WORDS: [&str; 28] = [
    "",
    "a",
    "None",
    "Transparent",
    "2M",
    "auto",
    "managed",
    "kernel",
    "file",
    "radix",
    "global",
    "Async",
    "Writeback",
    "Diff",
    "Paused",
    "Stop",
    "plain",
    "balloon",
    "mem",
    "vsock",
    "Debug",
    "06:00:00:00:00:01",
    "+1:é:0:0:0:0",
    "00",
    "a -- \"b\" --",
    "é\u{2003}--\u{2003}",
    "\0",
    "a\nb",
];

fn any(input: &mut Input<'_>) -> Value {
    match input.below(10) {
        0 => Value::Null,
        1 => input.one_in(2).into(),
        2 | 3 => input.number().into(),
        4 => (input.number() as i64).wrapping_neg().into(),
        5 => f64::from_bits(input.word(8)).into(),
        6 => input.pick(&WORDS).into(),
        7 => input.pick(&WORDS).repeat(input.index(1100)).into(),
        8 => json!([]),
        _ => json!({}),
    }
}

fn edit_text(text: &str, input: &mut Input<'_>) -> String {
    let mut bytes = text.as_bytes().to_vec();
    if text.len() >= 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        let at = input.index(bytes.len());
        bytes[at] = input.pick(b"0123456789abcdef");
    } else if input.one_in(2) {
        input.damage(&mut bytes);
    } else {
        return input.pick(&WORDS).into();
    }
    String::from_utf8_lossy(&bytes).into()
}

/// Makes one change somewhere in `value`. Mostly a leaf gets another value of its type.
pub(crate) fn edit(value: &mut Value, input: &mut Input<'_>) {
    let is_here = input.one_in(16);
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let name = fields.keys().nth(input.index(fields.len())).expect("there are so many").clone();
            match is_here.then(|| input.below(3)) {
                None => edit(&mut fields[&name], input),
                Some(0) => drop(fields.remove(&name)),
                Some(1) => drop(fields.insert(edit_text(&name, input), any(input))),
                Some(_) => fields[&name] = any(input),
            }
        }
        Value::Array(items) if !items.is_empty() => {
            let at = input.index(items.len());
            match (is_here || input.one_in(4)).then(|| input.below(3)) {
                None => edit(&mut items[at], input),
                Some(0) => drop(items.remove(at)),
                Some(1) => items.push(items[at].clone()),
                Some(_) => items.swap(0, at),
            }
        }
        Value::Bool(flag) if !is_here => *flag = !*flag,
        Value::Number(number) if !is_here => {
            let old = number.as_u64().unwrap_or(0);
            *value = match input.below(4) {
                0 => old ^ 1 << input.below(64),
                1 => old.wrapping_mul(input.below(5)),
                _ => input.number(),
            }
            .into();
        }
        Value::String(text) if !is_here => *text = edit_text(text, input),
        _ => *value = any(input),
    }
}

/// The text of `value` after a few changes. Now and then it is no JSON any more.
#[cfg(feature = "monitor")]
pub(crate) fn edited(mut value: Value, input: &mut Input<'_>) -> Vec<u8> {
    (0..input.pick(&[0, 1, 1, 1, 2, 2, 3, 8])).for_each(|_| edit(&mut value, input));
    let mut text = value.to_string().into_bytes();
    while input.one_in(8) {
        input.damage(&mut text);
    }
    text
}

//! The name of an image in a registry, by the grammar and the defaults of Docker's distribution.
//!
//! `Reference` can parse itself, but that links `regex` in. Its Unicode tables would cost every monitor 140 KiB of relocated memory.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use oci_client::Reference;
use regex_lite::Regex;

const HUB: &str = "docker.io";
const LONGEST_REPOSITORY: usize = 255;

static GRAMMAR: LazyLock<Regex> = LazyLock::new(|| {
    let (label, folder) = ("[[:alnum:]](?:[[:alnum:]-]*[[:alnum:]])?", "[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*");
    let name = format!(r"(?:{label}(?:\.{label})*(?::\d+)?/)?{folder}(?:/{folder})*");
    let digest = "sha256:[[:xdigit:]]{64}|sha384:[[:xdigit:]]{96}|sha512:[[:xdigit:]]{128}";
    Regex::new(&format!(r"^({name})(?::(\w[\w.-]{{0,127}}))?(?:@({digest}))?$")).expect("the pattern is sound")
});

pub fn parse(text: &str) -> Result<Reference> {
    let parts = GRAMMAR.captures(text).context("one has the form [HOST/]lower-case/name[:TAG][@sha256:64 DIGITS]")?;
    let is_a_host = |first: &str| first == "localhost" || first.contains(['.', ':']);
    let (registry, repository) = match parts[1].split_once('/').filter(|(first, _)| is_a_host(first)) {
        Some(("index.docker.io", rest)) => (HUB, rest),
        other => other.unwrap_or((HUB, &parts[1])),
    };
    let owner = if registry == HUB && !repository.contains('/') { "library/" } else { "" };
    let (registry, repository) = (registry.to_owned(), format!("{owner}{repository}"));
    ensure!(repository.len() <= LONGEST_REPOSITORY, "its name has more than {LONGEST_REPOSITORY} characters");
    Ok(match [2, 3].map(|group| parts.get(group).map(|part| part.as_str().to_owned())) {
        [tag, None] => Reference::with_tag(registry, repository, tag.unwrap_or_else(|| "latest".into())),
        [None, Some(digest)] => Reference::with_digest(registry, repository, digest),
        [Some(tag), Some(digest)] => Reference::with_tag_and_digest(registry, repository, tag, digest),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_the_clients_own_parser() {
        let hosts = ["", "localhost/", "h:5000/", "a-b.C/", "index.docker.io/", "docker.io/", "Me/", "a-.b/", "h:/"];
        let [longest, too_long] = [247, 256].map(|length| "n".repeat(length));
        let names = ["debian", "me/a__b.c--d", "a___b", "Big", "a//b", "a-", "", &longest, &too_long];
        let digest = |kind: &str, length| format!("@{kind}:{}", "f".repeat(length));
        let (both, long_tag) = (format!(":1{}", digest("sha512", 128)), format!(":{}", "t".repeat(129)));
        let digests = [digest("sha256", 64), digest("sha256", 63), digest("md5", 32)];
        let ends = ["", ":_v1.2-X", ":-a", ":", "\n", &both, &long_tag, &digests[0], &digests[1], &digests[2]];
        let mut accepted = 0;
        for text in
            hosts.iter().flat_map(|host| names.map(|name| ends.map(|end| format!("{host}{name}{end}")))).flatten()
        {
            assert_eq!(parse(&text).ok(), text.parse().ok(), "{text:?}");
            accepted += usize::from(parse(&text).is_ok());
        }
        assert!(accepted >= 7 * 3 * 4, "{accepted}");
    }
}

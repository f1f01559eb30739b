//! Digests, and reading that checks them.

use std::fmt;
use std::io::{self, Read};

use anyhow::{Context as _, Result, ensure};
use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

/// Well-formed, and so safe in a path and in a URL.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

fn algorithm(name: &str) -> Option<&'static Algorithm> {
    match name {
        "sha256" => Some(&SHA256),
        "sha512" => Some(&SHA512),
        _ => None,
    }
}

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let is_valid = text.split_once(':').is_some_and(|(name, hex)| {
            algorithm(name).is_some_and(|it| hex.len() == 2 * it.output_len())
                && hex.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        });
        ensure!(is_valid, "{:?} is no SHA-256 or SHA-512 digest", String::from_iter(text.chars().take(150)));
        Ok(Self(text))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(output)
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", hex::encode(ring::digest::digest(&SHA256, bytes))))
    }

    /// The algorithm's name, and the digits.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once(':').expect("it was checked")
    }

    pub fn check(&self, bytes: &[u8]) -> Result<()> {
        let mut reader = Checked::new(bytes, Some(self));
        io::copy(&mut reader, &mut io::sink())?;
        reader.finish()
    }
}

pub struct Checked<'d, R> {
    reader: R,
    expected: Option<(&'d Digest, Context)>,
}

impl<'d, R> Checked<'d, R> {
    pub fn new(reader: R, digest: Option<&'d Digest>) -> Self {
        let start = |digest: &Digest| Context::new(algorithm(digest.parts().0).expect("it was checked"));
        Self { reader, expected: digest.map(|digest| (digest, start(digest))) }
    }

    /// Compares all that has been read.
    pub fn finish(self) -> Result<()> {
        let Some((digest, hash)) = self.expected else { return Ok(()) };
        let ((name, expected), found) = (digest.parts(), hex::encode(hash.finish()));
        (found == expected).then_some(()).with_context(|| format!("its digest is {name}:{found} instead of {digest}"))
    }
}

impl<R: Read> Read for Checked<'_, R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.reader.read(into)?;
        if let Some((_, hash)) = &mut self.expected {
            hash.update(&into[..length]);
        }
        Ok(length)
    }
}

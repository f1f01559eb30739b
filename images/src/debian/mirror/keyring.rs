//! The OpenPGP keys that may sign a release.

use anyhow::{Context, Result, bail, ensure};
use pgp::composed::{CleartextSignedMessage, Deserializable, SignedPublicKey};
use pgp::types::{Fingerprint, KeyDetails};

/// The Debian project's archive keys, unchanged from its package `debian-archive-keyring` 2023.3+deb12u2, which says
/// that they fall under no copyright. Debian signs a release with the next one's keys too.
const DEBIAN: [&[u8]; 6] = [
    include_bytes!("keys/bookworm-automatic.gpg"),
    include_bytes!("keys/bookworm-security-automatic.gpg"),
    include_bytes!("keys/bookworm-stable.gpg"),
    include_bytes!("keys/trixie-automatic.gpg"),
    include_bytes!("keys/trixie-security-automatic.gpg"),
    include_bytes!("keys/trixie-stable.gpg"),
];

/// Each key is trusted as it is, with all its subkeys.
pub struct Keyring(Vec<SignedPublicKey>);

impl Keyring {
    pub fn debian() -> Result<Self> {
        Self::parse(&DEBIAN)
    }

    /// Takes public keys in their binary form.
    pub fn parse(keys: &[&[u8]]) -> Result<Self> {
        let keys = keys.iter().map(|&key| SignedPublicKey::from_bytes(key).context("an archive key is damaged"));
        Ok(Self(keys.collect::<Result<_>>()?))
    }

    pub fn fingerprints(&self) -> impl Iterator<Item = Fingerprint> {
        self.0.iter().flat_map(|key| {
            [key.fingerprint()].into_iter().chain(key.public_subkeys.iter().map(|subkey| subkey.fingerprint()))
        })
    }

    /// The text of a clear-signed file. One good signature is enough, since the others may be by older or newer keys.
    pub(super) fn verify(&self, file: &[u8]) -> Result<String> {
        // The parser's errors quote their input at length.
        let Ok((message, _)) = CleartextSignedMessage::from_armor(file) else { bail!("it is not a signed file") };
        let has_signed = |key: &SignedPublicKey| {
            message.verify(key).is_ok() || key.public_subkeys.iter().any(|subkey| message.verify(subkey).is_ok())
        };
        if self.0.iter().any(has_signed) {
            return Ok(message.signed_text());
        }
        let signers = Vec::from_iter(message.signatures().iter().flat_map(|signature| signature.issuer_fingerprint()));
        ensure!(!self.fingerprints().any(|known| signers.contains(&&known)), "it has changed since it was signed");
        let signers = Vec::from_iter(signers.iter().map(|signer| format!("{signer:X}")));
        bail!("none of Debian's archive keys has signed it (its signers are [{}])", signers.join(", "))
    }
}

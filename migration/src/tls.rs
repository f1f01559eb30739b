//! Mutual TLS: each side shows a certificate, and takes only one that the same authority has signed.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::Security;

const MISMATCH: &str = "the certificate and the key do not go together";

/// The contents of a host's three files, as PEM.
pub struct Credentials {
    /// The certificates of those who may sign the other side's.
    pub authority: Vec<u8>,
    /// Its own, with any that lead to an authority.
    pub certificate: Vec<u8>,
    /// That one's.
    pub key: Vec<u8>,
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but the other provider needs aws-lc")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Editors of some systems start a text with this.
fn text(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

fn certificates(pem: &[u8], file: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(text(pem)).collect::<Result<Vec<_>, _>>();
    let all = all.with_context(|| format!("{file} is damaged"))?;
    ensure!(!all.is_empty(), "{file} has no certificate in PEM format");
    Ok(all)
}

impl Credentials {
    fn parse(&self) -> Result<(Arc<RootCertStore>, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let ([authority, certificate], mut roots) =
            (["the authority's file", "the certificate's file"], RootCertStore::empty());
        let add = |root| roots.add(root).with_context(|| format!("{authority} is damaged"));
        certificates(&self.authority, authority)?.into_iter().try_for_each(add)?;
        let private = PrivateKeyDer::from_pem_slice(text(&self.key));
        let private = private.context("the key's file has no private key in PEM format without a password")?;
        Ok((roots.into(), certificates(&self.certificate, certificate)?, private))
    }

    /// For a source. The destination's certificate must be for `host`, which is a name or an IP address.
    pub fn for_dialling(&self, host: &str) -> Result<Security> {
        let (roots, chain, key) = self.parse()?;
        let name =
            ServerName::try_from(host.to_owned()).with_context(|| format!("{host:?} cannot have a certificate"))?;
        let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
        let mut config = builder.with_root_certificates(roots).with_client_auth_cert(chain, key).context(MISMATCH)?;
        config.resumption = Resumption::disabled();
        Ok(Security::Dialling(config.into(), name))
    }

    /// For a destination.
    pub fn for_listening(&self) -> Result<Security> {
        let ((roots, chain, key), provider) = (self.parse()?, provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
        let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13])?;
        let mut config = builder.with_client_cert_verifier(verifier).with_single_cert(chain, key).context(MISMATCH)?;
        config.send_tls13_tickets = 0;
        Ok(Security::Listening(config.into()))
    }
}

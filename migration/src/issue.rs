//! Credentials for hosts that have no authority of their own.

use anyhow::{Context, Result};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::ServerName;

use crate::Credentials;

/// One set that all of these `hosts` share. The authority's key is dropped, so it signs nothing else.
pub fn issue(hosts: &[String]) -> Result<Credentials> {
    for host in hosts {
        ServerName::try_from(&**host)
            .ok()
            .with_context(|| format!("{host:?} is neither a host's name nor an IP address"))?;
    }
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.distinguished_name.push(DnType::CommonName, "Bellows migration authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let (mut own, key) = (CertificateParams::new(hosts)?, KeyPair::generate()?);
    own.extended_key_usages = vec![ClientAuth, ServerAuth];
    own.distinguished_name.push(DnType::CommonName, "Bellows migration");
    let certificate = own.signed_by(&key, &authority)?.pem().into();
    Ok(Credentials { authority: authority.pem().into(), certificate, key: key.serialize_pem().into() })
}

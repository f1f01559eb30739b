//! One repository of a registry. The runtime works only while a call waits for it, and its threads end with this.

use std::io::{self, Cursor, Read};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream};
use oci_client::errors::{OciDistributionError as Error, OciErrorCode};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use tokio::runtime::{Builder, Runtime};

use super::credentials;
use super::digest::Digest;
use super::image::Store;

const MANIFESTS: [&str; 4] =
    [OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE];
/// For a whole request, or for the next bytes of a blob.
const TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Registry {
    client: Client,
    reference: Reference,
    credentials: Result<RegistryAuth, String>,
    runtime: Runtime,
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _port)| host);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn client(registry: &str, protocol: ClientProtocol) -> Result<Client> {
    let mut config = ClientConfig {
        protocol,
        connect_timeout: Some(CONNECT_TIMEOUT),
        user_agent: concat!("bellows/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    if is_loopback(registry) {
        // A proxy has a loopback of its own. The client takes exceptions only along with the proxy that they are for.
        let proxy = |names: [&str; 4]| names.iter().find_map(|it| std::env::var(it).ok().filter(|it| !it.is_empty()));
        config.http_proxy = proxy(["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"]);
        config.https_proxy = proxy(["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]);
        let exceptions = std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy")).unwrap_or_default();
        config.no_proxy = Some(format!("localhost,127.0.0.0/8,{exceptions}"));
    }
    // It fails only if there is a provider already.
    #[expect(deprecated, reason = "it lacks post-quantum key exchange, but the other provider needs aws-lc")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Client::try_from(config).context("cannot set up HTTPS, which needs the system's CA certificates")
}

impl Registry {
    pub fn connect(reference: &Reference) -> Result<Self> {
        let host = reference.resolve_registry();
        let mut registry = Self {
            client: client(host, ClientProtocol::Https)?,
            reference: reference.clone(),
            credentials: credentials::of(reference),
            runtime: Builder::new_current_thread().enable_all().build()?,
        };
        let log_in = |it: &Self| it.wait(it.client.auth(reference, it.auth(), RegistryOperation::Pull));
        let mut answer = log_in(&registry)?;
        if is_loopback(host) && matches!(&answer, Err(Error::RequestError(error)) if error.is_connect()) {
            registry.client = client(host, ClientProtocol::HttpsExcept(vec![host.into()]))?;
            answer = log_in(&registry)?;
        }
        answer.map_err(|error| registry.explain(error))?;
        Ok(registry)
    }

    fn auth(&self) -> &RegistryAuth {
        self.credentials.as_ref().unwrap_or(&RegistryAuth::Anonymous)
    }

    fn wait<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let silent = |_| io::Error::other(format!("the registry has not answered for {} s", TIMEOUT.as_secs()));
        self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await }).map_err(silent)
    }

    fn explain(&self, error: Error) -> anyhow::Error {
        let has = |wanted: &[OciErrorCode]| match &error {
            Error::RegistryError { envelope, .. } => envelope.errors.iter().any(|it| wanted.contains(&it.code)),
            _ => false,
        };
        let host = self.reference.registry();
        if has(&[OciErrorCode::ManifestUnknown, OciErrorCode::NameUnknown]) {
            anyhow!("{host} has no such image")
        } else if has(&[OciErrorCode::Denied])
            || matches!(error, Error::UnauthorizedError { .. } | Error::AuthenticationFailure(_))
        {
            let reason = self.credentials.as_ref().err().map_or("Docker's credentials were sent", String::as_str);
            anyhow!("{host} denies access, or has no such image ({reason}); check the name, or `docker login`")
        } else {
            error.into()
        }
    }

    fn fetch_manifest(&self, reference: &Reference) -> Result<Vec<u8>> {
        let answer = self.wait(self.client.pull_manifest_raw(reference, self.auth(), &MANIFESTS))?;
        Ok(answer.map_err(|error| self.explain(error))?.0.into())
    }

    /// The one that the reference names.
    pub fn top_manifest(&self) -> Result<Vec<u8>> {
        self.fetch_manifest(&self.reference)
    }
}

impl Store for Registry {
    fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.fetch_manifest(&self.reference.clone_with_digest(digest.to_string()))
    }

    fn locate(&self, digest: &Digest) -> String {
        digest.to_string()
    }

    /// By its digest alone, so the other URLs that a manifest may give are never followed.
    fn open(&self, digest: &str) -> Result<Box<dyn Read + '_>> {
        let answer = self.wait(self.client.pull_blob_stream(&self.reference, digest))?;
        let stream = answer.map_err(|error| self.explain(error))?;
        Ok(Box::new(Download { registry: self, stream: Some(stream), chunk: Cursor::default() }))
    }
}

struct Download<'r> {
    registry: &'r Registry,
    /// Gone after its end, and after an error.
    stream: Option<SizedStream>,
    chunk: Cursor<Vec<u8>>,
}

impl Read for Download<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.chunk.position() == self.chunk.get_ref().len() as u64 {
            let Some(mut stream) = self.stream.take() else { break };
            if let Some(chunk) = self.registry.wait(stream.next())? {
                self.chunk = Cursor::new(chunk?.into());
                self.stream = Some(stream);
            }
        }
        self.chunk.read(into)
    }
}

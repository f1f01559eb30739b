//! One repository of a registry. The runtime works only while a call waits for it, and its threads end with this.

use std::io::{self, Cursor, Read};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol, SizedStream};
use oci_client::errors::OciDistributionError as Error;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use reqwest::StatusCode;
use reqwest::header::ACCEPT;
use tokio::runtime::{Builder, Runtime};

use super::digest::Digest;
use super::image::Store;
use super::{credentials, documents};

const MANIFESTS: [&str; 4] =
    [OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE];
/// For a whole request, or for the next bytes of a blob.
const TIMEOUT: Duration = Duration::from_secs(60);
const USER_AGENT: &str = concat!("bellows/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Registry {
    client: Client,
    /// For manifests, which the other would hold in memory at any size.
    http: reqwest::Client,
    scheme: &'static str,
    token: Option<String>,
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
        user_agent: USER_AGENT,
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
        let http = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).user_agent(USER_AGENT);
        let mut registry = Self {
            client: client(host, ClientProtocol::Https)?,
            http: if is_loopback(host) { http.no_proxy() } else { http }.build()?,
            scheme: "https",
            token: None,
            reference: reference.clone(),
            credentials: credentials::of(reference),
            runtime: Builder::new_current_thread().enable_all().build()?,
        };
        let log_in = |it: &Self| it.wait(it.client.auth(reference, it.auth(), RegistryOperation::Pull));
        let mut answer = log_in(&registry)?;
        if is_loopback(host) && matches!(&answer, Err(Error::RequestError(error)) if error.is_connect()) {
            registry.client = client(host, ClientProtocol::HttpsExcept(vec![host.into()]))?;
            registry.scheme = "http";
            answer = log_in(&registry)?;
        }
        registry.token = answer.map_err(|error| registry.explain(error))?;
        Ok(registry)
    }

    fn auth(&self) -> &RegistryAuth {
        self.credentials.as_ref().unwrap_or(&RegistryAuth::Anonymous)
    }

    fn wait<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        let silent = |_| io::Error::other(format!("the registry has not answered for {} s", TIMEOUT.as_secs()));
        self.runtime.block_on(async { tokio::time::timeout(TIMEOUT, work).await }).map_err(silent)
    }

    fn denial(&self) -> anyhow::Error {
        let host = self.reference.registry();
        let reason = self.credentials.as_ref().err().map_or("Docker's credentials were sent", String::as_str);
        anyhow!("{host} denies access, or has no such image ({reason}); check the name, or `docker login`")
    }

    fn explain(&self, error: Error) -> anyhow::Error {
        match error {
            Error::UnauthorizedError { .. } | Error::AuthenticationFailure(_) => self.denial(),
            _ => error.into(),
        }
    }

    async fn fetch_manifest(&self, tag_or_digest: &str) -> Result<Vec<u8>> {
        let (host, repository) = (self.reference.resolve_registry(), self.reference.repository());
        let url = format!("{}://{host}/v2/{repository}/manifests/{tag_or_digest}", self.scheme);
        let request = self.http.get(url).header(ACCEPT, MANIFESTS.join(", "));
        let request = match (&self.token, self.auth()) {
            (Some(token), _) => request.bearer_auth(token),
            (None, RegistryAuth::Basic(user, password)) => request.basic_auth(user, Some(password)),
            (None, _) => request,
        };
        let mut response = request.send().await?;
        match response.status() {
            StatusCode::OK => {}
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Err(self.denial()),
            StatusCode::NOT_FOUND => bail!("{} has no such image", self.reference.registry()),
            status => bail!("{host} answers {status}"),
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            bytes.extend_from_slice(&chunk);
            documents::check_size(bytes.len() as u64).context("its manifest")?;
        }
        Ok(bytes)
    }

    /// The one that the reference names.
    pub fn top_manifest(&self) -> Result<Vec<u8>> {
        self.wait(self.fetch_manifest(self.reference.digest().or(self.reference.tag()).unwrap_or("latest")))?
    }
}

impl Store for Registry {
    fn manifest(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.wait(self.fetch_manifest(&digest.to_string()))?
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

//! What Docker's `config.json` and its helpers have for a registry.

use docker_credential::{CredentialRetrievalError as Error, DockerCredential};
use oci_client::Reference;
use oci_client::secrets::RegistryAuth;

/// The error says why there are none. It matters only once the registry has refused, since most images are public.
pub fn of(reference: &Reference) -> Result<RegistryAuth, String> {
    let server = match reference.resolve_registry() {
        // `docker login` files its default registry under this name.
        "index.docker.io" => "https://index.docker.io/v1/",
        other => other,
    };
    match docker_credential::get_credential(server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => Ok(RegistryAuth::Basic(user, password)),
        Ok(DockerCredential::IdentityToken(_)) => Err("Docker has an identity token, which is not supported".into()),
        Err(Error::NoCredentialConfigured) => Err("Docker's config.json has no credentials for it".into()),
        Err(Error::ConfigNotFound | Error::ConfigReadError) => Err("Docker's config.json is missing or wrong".into()),
        // Its output may hold a secret.
        Err(Error::HelperFailure { helper, .. }) => Err(format!("{helper} gave no credentials")),
        Err(error) => Err(format!("Docker's credentials are of no use: {error}")),
    }
}

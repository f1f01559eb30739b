//! Spells a reference out as Docker does. The client's parser compiles a large regular expression first, which takes
//! many times as long as all the rest of finding an image in the cache.

const DEFAULT_REGISTRY: &str = "docker.io";

/// Does not check it.
pub fn whole(reference: &str) -> String {
    let (registry, rest) = match reference.split_once('/') {
        Some(("index.docker.io", rest)) => (DEFAULT_REGISTRY, rest),
        Some((host, rest)) if host.contains(['.', ':']) || host == "localhost" => (host, rest),
        _ => (DEFAULT_REGISTRY, reference),
    };
    let owner = if registry == DEFAULT_REGISTRY && !rest.contains('/') { "library/" } else { "" };
    let tag = if rest.contains(':') { "" } else { ":latest" };
    format!("{registry}/{owner}{rest}{tag}")
}

#[cfg(test)]
mod tests {
    use oci_client::Reference;

    #[test]
    fn it_agrees_with_the_clients_parser() {
        let digest = format!("@sha256:{}", "0".repeat(64));
        for host in ["", "docker.io/", "index.docker.io/", "localhost/", "host:5000/", "a.example/"] {
            for repository in ["app", "a.b", "owner/app", "a/b/c"] {
                for end in ["", ":1.2", &digest, &format!(":1{digest}")] {
                    let name = [host, repository, end].concat();
                    assert_eq!(super::whole(&name), name.parse::<Reference>().unwrap().whole());
                }
            }
        }
    }
}

//! Pulls from Debian's registry, and from one that misbehaves.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::time::Duration;

use serde_json::json;

use crate::forge::{Image, Tar, digest, noise};
use crate::local::{assert_is_umocis, umoci_layout};
use crate::mock::Mock;
use crate::reader::{outline, read};
use crate::registry::{PASSWORD, Registry, USER, run};
use crate::user::{User, answer, root_of};

tests![
    an_open_registry_serves_each_format,
    a_password_comes_from_dockers_file_or_its_helper,
    the_policy_decides_when_the_registry_is_asked,
    a_registry_is_held_to_digests_and_limits,
    an_interrupted_pull_leaves_nothing_behind,
    a_second_pull_waits_for_the_first,
    only_loopback_gets_plain_http_and_no_proxy,
];

/// Only keeps a broken test from hanging.
const DEADLINE: Duration = Duration::from_secs(120);

fn an_open_registry_serves_each_format() {
    let user = User::new();
    let (layout, registry) = (umoci_layout(&user), Registry::start(&user.path("registry"), false));
    let zstd = ["--dest-compress-format=zstd", "--dest-compress"];
    for (name, options) in [("zstd/app:1", &zstd[..]), ("docker/app:1", &["--format=v2s2"])] {
        assert_is_umocis(&User::new().root("missing", registry.push(&layout, "one", name, options)));
    }
    let reference = registry.push(&layout, "one", "app:latest", &[]);
    let root = user.root("missing", reference.trim_end_matches(":latest"));
    assert_is_umocis(&root);
    user.refuses("missing", reference.replace("latest", "other"), "has no such image");
    drop(registry);
    user.finds("missing", &reference, &root);
    assert_eq!(user.call("remove", reference.trim_end_matches(":latest"))["names"], json!([reference]));
}

fn a_password_comes_from_dockers_file_or_its_helper() {
    let mut user = User::new();
    let registry = Registry::start(&user.path("registry"), true);
    let reference = registry.push(&umoci_layout(&user), "one", "app:1", &[]);
    user.refuses("missing", &reference, "denies access, or has no such image (Docker's config.json is missing");
    let wrong = json!({"auths": {&registry.address: {"username": USER, "password": "wrong"}}});
    user.write(".docker/config.json", wrong.to_string());
    user.refuses("missing", &reference, "Docker's credentials were sent");
    registry.log_in(&user.path(".docker"));
    let root = user.root("missing", &reference);
    assert_is_umocis(&root);

    user.variables = vec![("DOCKER_CONFIG", "elsewhere".into()), ("PATH", user.path("bin").display().to_string())];
    let login = json!({"Username": USER, "Secret": PASSWORD});
    let script = format!("#!/bin/sh\nread server\n[ $server = {} ] && echo '{login}'\n", registry.address);
    // A copy by another process, since a child of this one may inherit a descriptor that keeps the file busy.
    fs::set_permissions(user.write("bin/script", script), Permissions::from_mode(0o755)).unwrap();
    run(Command::new("cp").args(["script", "docker-credential-test"]).current_dir(user.path("bin")));
    user.write("elsewhere/config.json", "{}");
    user.refuses("always", &reference, "has no credentials for it");
    for settings in [json!({"credsStore": "test"}), json!({"credHelpers": {&registry.address: "test"}})] {
        user.write("elsewhere/config.json", settings.to_string());
        assert_eq!(user.root("always", &reference), root);
    }
}

fn the_policy_decides_when_the_registry_is_asked() {
    let [first, second] = ["a=1", "a=2"].map(|entry| Image::of([Tar::of(&[entry])]));
    let (user, mock) = (User::new(), Mock::start(first.layout()));
    let reference = mock.reference(":1");
    user.refuses("never", &reference, "the cache does not have it");
    assert_eq!(mock.state().requests, [""; 0]);
    let root = user.root("missing", &reference);
    mock.state().requests.clear();
    user.finds("missing", &reference, &root);
    user.finds("never", &reference, &root);
    user.finds("missing", mock.reference(&format!("@{}", digest(first.layout().index().as_bytes()))), &root);
    assert_eq!(mock.state().requests, [""; 0]);

    user.finds("always", &reference, &root);
    assert_eq!(user.root("missing", mock.reference(":alias")), root);
    let asked = |end: &str| mock.state().requests.iter().filter(|path| path.ends_with(end)).count();
    assert_eq!((asked("/manifests/1"), asked(&digest(&first.layers[0]))), (1, 0));
    mock.state().layout = second.layout();
    for (tag, images) in [(":1", 2), (":alias", 1)] {
        assert_eq!(outline(&read(&user.root("always", mock.reference(tag)))), ["a=2"]);
        assert_eq!(user.cached("erofs"), images);
    }
}

fn a_registry_is_held_to_digests_and_limits() {
    let layout = Image::of([Tar::of(&["a=1"])]).layout();
    let (user, mock) = (User::new(), Mock::start(layout.clone()));
    assert_eq!(layout.blobs.len(), 3);
    for (digest, blob) in &layout.blobs {
        mock.state().layout.blobs.get_mut(digest).unwrap()[blob.len() / 2] ^= 1;
        user.refuses("missing", mock.reference(":1"), digest);
        mock.state().layout = layout.clone();
    }
    user.refuses("missing", mock.reference(&format!("@{}", digest(b"other"))), &digest(b"other"));
    mock.state().layout.manifests[0]["comment"] = "x".repeat(9 << 20).into();
    // Its second half never comes.
    mock.state().halt = Some("1".into());
    user.refuses("missing", mock.reference(":1"), "larger than the limit of 4 MiB");
}

/// With its one layer.
fn large_image() -> (Mock, Vec<u8>) {
    let mut image = Image::of([Tar::default().file("a", &noise(0, 2 << 20))]);
    (Mock::start(image.layout()), image.layers.remove(0))
}

fn an_interrupted_pull_leaves_nothing_behind() {
    let (user, (mock, layer)) = (User::new(), large_image());
    let halted_pull = || {
        mock.state().halt = Some(digest(&layer));
        (user.start("missing", mock.reference(":1")), mock.halted.recv_timeout(DEADLINE).unwrap())
    };
    let (pull, connection) = halted_pull();
    drop(connection);
    assert!(answer(pull).unwrap_err().contains("layer 1 of 1"));
    assert_eq!(user.cached("part"), 0);
    for _ in 0..2 {
        let (mut pull, _connection) = halted_pull();
        pull.kill().and_then(|()| pull.wait()).unwrap();
        assert_eq!((user.call("list", ""), user.cached("part")), (json!([]), 1));
    }
    assert!(read(&user.root("missing", mock.reference(":1")))["a"].data == noise(0, 2 << 20));
    assert_eq!(["erofs", "json", "part"].map(|kind| user.cached(kind)), [1, 1, 0]);
}

fn a_second_pull_waits_for_the_first() {
    let (user, (mock, layer)) = (User::new(), large_image());
    mock.state().halt = Some(digest(&layer));
    let first = user.start("missing", mock.reference(":1"));
    let mut connection = mock.halted.recv_timeout(DEADLINE).unwrap();
    let mut second = user.start("missing", mock.reference(":1"));
    let said = BufReader::new(second.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.contains("waiting for another process"), "{said}");
    // Other names do not wait, and their sweep spares the work in progress.
    user.root("folder", user.write("in/a", "1").parent().unwrap());
    connection.write_all(&layer[layer.len() / 2..]).unwrap();
    assert_eq!(root_of(first), root_of(second));
    assert_eq!(mock.state().requests.iter().filter(|path| path.ends_with(&digest(&layer))).count(), 1);
}

fn only_loopback_gets_plain_http_and_no_proxy() {
    let [mock, proxy] = [(); 2].map(|()| Mock::start(Image::of([Tar::of(&["a=1"])]).layout()));
    let mut user = User::new();
    // Linux takes this address to the same listener, but it is not one of loopback's.
    let remote = mock.reference(":1").replace("127.0.0.1", "0.0.0.0");
    user.refuses("missing", &remote, "https://0.0.0.0");
    assert_eq!(mock.state().requests, ["no GET"]);
    user.variables = ["http_proxy", "https_proxy"].map(|name| (name, format!("http://{}", proxy.address))).into();
    user.root("missing", mock.reference(":1"));
    assert_eq!(proxy.state().requests, [""; 0]);
    user.refuses("missing", &remote, "https://0.0.0.0");
    assert_eq!(proxy.state().requests, ["no GET"]);
}

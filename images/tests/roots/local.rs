//! Layouts and archives.

use std::fs;
use std::path::PathBuf;

use bellows_images::roots::{Process, Root};
use serde_json::json;

use crate::forge::{Image, Layout, Tar, digest, gzip};
use crate::mock::Mock;
use crate::reader::{outline, read};
use crate::registry::{copy_image, make_image};
use crate::user::User;

tests![
    a_layout_of_umoci_and_its_archives_give_one_image,
    both_forms_of_docker_save_are_read,
    a_changed_source_is_read_again,
    an_index_gives_linux_on_amd64,
    every_digest_is_checked,
    an_archive_cannot_name_a_file_of_the_host,
    a_wrong_name_is_explained,
    a_bare_name_with_a_tag_is_a_path_only_if_that_holds_images,
];

/// Has the tag `one`.
pub fn umoci_layout(user: &User) -> PathBuf {
    user.write("lower/bin/app", "old");
    user.write("lower/etc/motd", "hello");
    user.write("upper/bin/app", "new");
    let settings = [
        "--config.entrypoint=/bin/app",
        "--config.cmd=serve",
        "--config.cmd=two words",
        "--config.env=A=b=c",
        "--config.user=app:staff",
        "--config.workingdir=/etc",
    ];
    make_image(&user.path("made"), "one", &[&user.path("lower"), &user.path("upper")], &settings);
    user.path("made")
}

pub fn assert_is_umocis(root: &Root) {
    let files = read(root);
    assert_eq!(outline(&files), ["bin/", "bin/app=new", "etc/", "etc/motd=hello"]);
    let process = Process {
        entrypoint: vec!["/bin/app".into()],
        command: vec!["serve".into(), "two words".into()],
        environment: vec!["A=b=c".into()],
        user: Some("app:staff".into()),
        folder: Some("/etc".into()),
    };
    assert_eq!((&root.process, files["bin/app"].owner), (&process, (0, 0)));
}

fn a_layout_of_umoci_and_its_archives_give_one_image() {
    let user = User::new();
    let layout = umoci_layout(&user);
    let root = user.root("missing", "./made");
    assert_is_umocis(&root);
    user.finds("never", &layout, &root);
    let [oci, docker] = ["oci.tar", "docker.tar"].map(|name| user.path(name));
    copy_image(&layout, "one", &format!("oci-archive:{}:one", oci.display()), &[]);
    copy_image(&layout, "one", &format!("docker-archive:{}:app:one", docker.display()), &[]);
    let packed = user.write("docker.tgz", gzip(&fs::read(&docker).unwrap()));
    for name in [oci.clone(), docker, packed, user.path("docker.tar:app:one"), user.path("docker.tar:one")] {
        let other = User::new();
        let root = other.root("missing", &name);
        assert_is_umocis(&root);
        other.finds("missing", &name, &root);
    }
    assert_eq!(user.root("missing", &oci), root);
    assert_eq!(user.call("list", "")[0]["names"], json!([layout, oci]));
    make_image(&layout, "two", &[&user.path("upper")], &[]);
    user.refuses("missing", "./made", "several images: add `:` and one of [one, two]");
    user.refuses("missing", "./made:three", "no such tag");
    assert_eq!(user.root("missing", "./made:one"), root);
    assert_eq!(outline(&read(&user.root("missing", "./made:two"))), ["bin/", "bin/app=new"]);
}

fn both_forms_of_docker_save_are_read() {
    let (twice, between) = (Tar::of(&["a=1"]), Tar::of(&["a=2", "b=2"]));
    let image = Image::of([twice.clone(), between.clone(), twice.clone()]);
    let config = image.config.to_string();
    let name = format!("{}.json", &digest(config.as_bytes())[7..]);
    let list = json!([{"Config": name, "RepoTags": null, "Layers": ["1/layer.tar", "2/layer.tar", "3/layer.tar"]}]);
    let old = Tar::of(&["3/layer.tar->../1/layer.tar", &format!("{name}={config}"), &format!("manifest.json={list}")]);
    let old = old.file("./2/layer.tar", &between.0).file("1/layer.tar", &twice.0);
    let blob = |bytes: &[u8]| format!("blobs/{}", digest(bytes).replace(':', "/"));
    let layers = Vec::from_iter(image.layers.iter().map(|layer| blob(layer)));
    let list = json!([{"Config": blob(config.as_bytes()), "RepoTags": ["app:1"], "Layers": layers}]);
    let new = image.layout().archive().and(&format!("manifest.json={list}"));
    for archive in [old, new] {
        let user = User::new();
        let root = user.root("missing", user.write("saved.tar", &archive.0));
        assert_eq!((outline(&read(&root)), &*root.id), (vec!["a=1".into(), "b=2".into()], &name[..64]));
        let mut forged = archive.0;
        let at = forged.windows(6).position(|bytes| bytes == b"rootfs").unwrap();
        forged[at] = b'p';
        user.refuses("missing", user.write("saved.tar", forged), "its configuration: its digest is");
    }
}

fn a_changed_source_is_read_again() {
    let user = User::new();
    for content in ["a=1", "a=2"] {
        let layout = Image::of([Tar::of(&[content])]).layout();
        let root = user.root("missing", user.write("image.tar", layout.archive().0));
        assert_eq!(outline(&read(&root)), [content]);
        assert_eq!((user.root("missing", layout.save(&user)), user.cached("erofs")), (root, 1));
    }
}

fn an_index_gives_linux_on_amd64() {
    let (user, mut layout) = (User::new(), Layout::default());
    let platforms = [("linux", "arm64", None), ("windows", "amd64", None), ("linux", "amd64", Some("v3"))];
    let all = Vec::from_iter(platforms.into_iter().chain([("linux", "amd64", None)]).map(|(os, machine, variant)| {
        let mut descriptor =
            layout.add_image(&Image::of([Tar::of(&[&format!("{os}={machine}{}", variant.unwrap_or(""))])]));
        descriptor["platform"] = json!({"os": os, "architecture": machine, "variant": variant});
        descriptor
    }));
    layout.manifests = vec![layout.add(json!({"manifests": all}).to_string())];
    assert_eq!(outline(&read(&user.root("missing", layout.save(&user)))), ["linux=amd64"]);
    layout.manifests = all[..2].into();
    user.refuses("missing", layout.save(&user), "no image for linux/amd64, only for linux/arm64, windows/amd64");
    let mut foreign = Image::of([]);
    foreign.config["architecture"] = "riscv64".into();
    user.refuses("missing", foreign.layout().save(&user), "it is for linux/riscv64");
}

fn every_digest_is_checked() {
    let user = User::new();
    let mut image = Image::of([Tar::of(&["a=1"]), Tar::of(&["b=2"])]);
    image.layers[0] = gzip(&image.layers[0]);
    let layout = image.layout();
    assert_eq!(layout.blobs.len(), 4);
    for (digest, blob) in &layout.blobs {
        let mut damaged = layout.clone();
        damaged.blobs.get_mut(digest).unwrap()[blob.len() / 2] ^= 1;
        user.refuses("missing", damaged.save(&user), &format!("instead of {digest}"));
    }
    for (length, words) in [(512, "ends"), (2048, "longer than its manifest says")] {
        let mut resized = layout.clone();
        resized.blobs.get_mut(&digest(&image.layers[1])).unwrap().resize(length, 0);
        user.refuses("missing", resized.save(&user), words);
    }
    image.layers.swap(0, 1);
    user.refuses("missing", image.layout().save(&user), "layer 1 of 2: unpacked: its digest is");
    image.layers.pop();
    user.refuses("missing", image.layout().save(&user), "its manifest has 1 layers, and its configuration 2");
}

fn an_archive_cannot_name_a_file_of_the_host() {
    let user = User::new();
    let outside = user.write("outside", Image::of([]).config.to_string());
    let list = |config: &str| json!([{"Config": config, "Layers": []}]).to_string();
    for (config, link, words) in [
        (outside.to_str().unwrap(), "x->x".into(), "the archive lacks it"),
        ("../outside", "x->x".into(), "leads outside the image"),
        ("x", format!("x->{}", outside.display()), "the archive lacks it"),
        ("x", "x=>../outside".into(), "leads outside the image"),
        ("x", "x->x".into(), "limit on symbolic links"),
        ("x", "../x=1".into(), "leads outside the image"),
    ] {
        let archive = Tar::of(&[&link]).file("manifest.json", list(config).as_bytes());
        user.refuses("missing", user.write("saved.tar", archive.0), words);
    }
    user.write("unpacked/manifest.json", list("../outside"));
    user.refuses("missing", "./unpacked", "leads outside the image");
    let manifests = vec![json!({"digest": "sha256:../../../outside", "size": 1})];
    user.refuses("missing", Layout { manifests, ..Layout::default() }.save(&user), "is no SHA-256");
}

fn a_wrong_name_is_explained() {
    let user = User::new();
    user.refuses("never", "./absent.tar", "\"./absent.tar\" does not exist");
    user.refuses("never", "/absent:tag", "does not exist");
    user.refuses("never", "No Such", "neither a file nor a reference");
    user.refuses("never", user.write("app/notes", "text"), "no tar archive");
    user.refuses("never", "./app", "neither the index.json");
}

fn a_bare_name_with_a_tag_is_a_path_only_if_that_holds_images() {
    let (user, mock) = (User::new(), Mock::start(Image::of([Tar::of(&["pulled"])]).layout()));
    let (folder, name) = (mock.reference(""), mock.reference(":1"));
    user.write(&format!("{folder}/notes"), "text");
    assert_eq!(outline(&read(&user.root("missing", &name))), ["pulled="]);
    user.write(&format!("{folder}/index.json"), "{}");
    user.refuses("missing", &name, "it holds no image");
}

//! Container images and a registry on loopback, with Debian's programs. The tests of `bellows-images` include this
//! file by its path, so it uses nothing else of this package.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use bellows_confine::{folders, process};
use bellows_images::debian::Apt;

/// Whom a registry with a password lets in.
pub const USER: &str = "tester";
/// That user's.
pub const PASSWORD: &str = "open sesame";
const PASSWORD_BCRYPT: &str = "$2y$04$bellowsbellowsbellowsuNcKIjDjT1ckv6rnp2W.8P79Sb0EP4ke";
const LOGIN_BASE64: &str = "dGVzdGVyOm9wZW4gc2VzYW1l";

/// Debian's `umoci`, `skopeo`, `docker-registry` or `fsck.erofs`, which are downloaded into the cache the first time.
pub fn program(name: &str) -> Command {
    let packages = ["docker-registry", "erofs-utils", "skopeo", "umoci"];
    let download = |into: &Path, scratch: &Path| Apt::new(scratch)?.unpack_program("image tools", &packages, into);
    let root = folders::cached("image-tools-1", download).expect("the image tools cannot be downloaded");
    let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| root.join(folder));
    let places = ["usr/bin", "usr/sbin"].map(|folder| root.join(folder).join(name));
    let mut command = Command::new(places.iter().find(|path| path.exists()).expect("no package has that program"));
    command.env("LD_LIBRARY_PATH", std::env::join_paths(libraries).unwrap());
    command
}

/// Panics unless it succeeds.
pub fn run(command: &mut Command) {
    let done = command.output().unwrap();
    assert!(done.status.success(), "{command:?}: {}", String::from_utf8_lossy(&done.stderr));
}

/// Adds an image to an OCI layout, which may not exist yet. Each folder becomes a layer that root owns. `settings`
/// are for `umoci config`, such as `--config.entrypoint=/bin/app`.
pub fn make_image(layout: &Path, tag: &str, layers: &[&Path], settings: &[&str]) {
    let image = format!("--image={}:{tag}", layout.display());
    if !layout.exists() {
        run(program("umoci").args(["init", "--layout"]).arg(layout));
    }
    run(program("umoci").args(["new", &image]));
    for folder in layers {
        run(program("umoci").args(["insert", "--rootless", &image]).arg(folder).arg("/"));
    }
    run(program("umoci").args(["config", &image, "--os=linux", "--architecture=amd64"]).args(settings));
}

/// Copies an image of a layout to a place in skopeo's words, such as `docker-archive:FILE:NAME:TAG`.
pub fn copy_image(layout: &Path, tag: &str, destination: &str, options: &[&str]) {
    let source = format!("oci:{}:{tag}", layout.display());
    let mut command = program("skopeo");
    command.env("XDG_DATA_HOME", layout.with_extension("skopeo"));
    run(command.args(["--insecure-policy", "copy", "--quiet"]).args(options).args([&source, destination]));
}

/// Speaks plain HTTP. It ends with this value, or with the thread that started it.
pub struct Registry {
    /// `127.0.0.1:PORT`
    pub address: String,
    server: Child,
}

impl Registry {
    /// Keeps its files in `folder`.
    pub fn start(folder: &Path, has_password: bool) -> Self {
        let [settings, users, storage] = ["config.yml", "users", "storage"].map(|name| folder.join(name));
        let mut text = format!(
            "version: 0.1\nlog: {{accesslog: {{disabled: true}}}}\nhttp: {{addr: \"127.0.0.1:0\"}}\n\
             storage: {{filesystem: {{rootdirectory: {storage:?}}}}}\n"
        );
        fs::create_dir_all(folder).unwrap();
        if has_password {
            fs::write(&users, format!("{USER}:{PASSWORD_BCRYPT}\n")).unwrap();
            text += &format!("auth: {{htpasswd: {{realm: tests, path: {users:?}}}}}\n");
        }
        fs::write(&settings, text).unwrap();
        let mut command = program("docker-registry");
        let mut server = process::tie(command.arg("serve").arg(settings)).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(server.stderr.take().unwrap());
        let address_in = |line: String| Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned());
        let address = (&mut log).lines().map(Result::unwrap).find_map(address_in).expect("the registry has ended");
        let mut rest = File::create(folder.join("log")).unwrap();
        std::thread::spawn(move || std::io::copy(&mut log, &mut rest));
        Self { address, server }
    }

    /// Pushes an image of a layout as `name`, such as `app:1`, and returns its reference. `options` are skopeo's.
    pub fn push(&self, layout: &Path, tag: &str, name: &str, options: &[&str]) -> String {
        let (reference, login) = (format!("{}/{name}", self.address), format!("--dest-creds={USER}:{PASSWORD}"));
        let options = [&["--dest-tls-verify=false", &login], options].concat();
        copy_image(layout, tag, &format!("docker://{reference}"), &options);
        reference
    }

    /// Writes what `docker login` would, into the `folder` that `DOCKER_CONFIG` is to name.
    pub fn log_in(&self, folder: &Path) {
        let text = format!(r#"{{"auths": {{"{}": {{"auth": "{LOGIN_BASE64}"}}}}}}"#, self.address);
        fs::create_dir_all(folder).and_then(|()| fs::write(folder.join("config.json"), text)).unwrap();
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill().and_then(|()| self.server.wait());
    }
}

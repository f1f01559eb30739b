//! Layers and images, byte by byte, so that they can be wrong.

use std::collections::BTreeMap;
use std::io::Write;

use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::user::User;

#[derive(Clone, Default)]
pub struct Tar(pub Vec<u8>);

impl Tar {
    /// In the form of [`crate::reader::outline`], and `name=>target` for a hard link. A bare name is an empty file.
    pub fn of(entries: &[&str]) -> Self {
        entries.iter().fold(Self::default(), |tar, entry| tar.and(entry))
    }

    pub fn and(self, entry: &str) -> Self {
        let link = |kind, arrow| entry.split_once(arrow).map(|(path, target)| (kind, path, target));
        match link(EntryType::Symlink, "->").or(link(EntryType::Link, "=>")) {
            Some((kind, path, target)) => self.pax("linkpath", target.as_bytes()).add(kind, path, b"", |_| ()),
            None if entry.ends_with('/') => self.add(EntryType::Directory, entry, b"", |it| it.set_mode(0o755)),
            None => {
                let (path, data) = entry.split_once('=').unwrap_or((entry, ""));
                self.file(path, data.as_bytes())
            }
        }
    }

    pub fn file(self, path: &str, data: &[u8]) -> Self {
        self.add(EntryType::Regular, path, data, |_| ())
    }

    pub fn add(mut self, kind: EntryType, path: &str, data: &[u8], change: impl FnOnce(&mut Header)) -> Self {
        let mut header = Header::new_gnu();
        match header.as_old_mut().name.get_mut(..path.len()) {
            Some(name) => name.copy_from_slice(path.as_bytes()),
            None => self = self.add_plain(EntryType::GNULongName, &[path.as_bytes(), b"\0"].concat()),
        }
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(data.len() as u64);
        change(&mut header);
        self.push(header, data)
    }

    pub fn add_plain(self, kind: EntryType, data: &[u8]) -> Self {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(data.len() as u64);
        self.push(header, data)
    }

    fn push(mut self, mut header: Header, data: &[u8]) -> Self {
        header.set_cksum();
        self.0.extend([header.as_bytes(), data].concat());
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn pax(self, key: &str, value: &[u8]) -> Self {
        let length = format!("{:08} {key}=", 11 + key.len() + value.len());
        self.add_plain(EntryType::XHeader, &[length.as_bytes(), value, b"\n"].concat())
    }

    pub fn xattr(self, name: &str, value: &[u8]) -> Self {
        self.pax(&format!("SCHILY.xattr.{name}"), value)
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes)))
}

/// Bytes that neither repeat nor compress.
pub fn noise(seed: u8, length: usize) -> Vec<u8> {
    let block = |index: usize| ring::digest::digest(&ring::digest::SHA512, format!("{seed} {index}").as_bytes());
    (0..).flat_map(|index| block(index).as_ref().to_vec()).take(length).collect()
}

#[derive(Clone)]
pub struct Image {
    pub config: Value,
    pub layers: Vec<Vec<u8>>,
}

impl Image {
    pub fn of(layers: impl IntoIterator<Item = Tar>) -> Self {
        let layers = Vec::from_iter(layers.into_iter().map(|tar| tar.0));
        let rootfs = json!({"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|it| digest(it)))});
        Self { config: json!({"os": "linux", "architecture": "amd64", "rootfs": rootfs}), layers }
    }

    pub fn layout(&self) -> Layout {
        let mut layout = Layout::default();
        layout.manifests = vec![layout.add_image(self)];
        layout
    }
}

#[derive(Clone, Default)]
pub struct Layout {
    pub blobs: BTreeMap<String, Vec<u8>>,
    pub manifests: Vec<Value>,
}

impl Layout {
    /// Returns its descriptor.
    pub fn add(&mut self, blob: impl AsRef<[u8]>) -> Value {
        let blob = blob.as_ref();
        self.blobs.insert(digest(blob), blob.into());
        json!({"digest": digest(blob), "size": blob.len()})
    }

    pub fn add_image(&mut self, image: &Image) -> Value {
        let layers = Vec::from_iter(image.layers.iter().map(|layer| self.add(layer)));
        let manifest = json!({"schemaVersion": 2, "config": self.add(image.config.to_string()), "layers": layers});
        self.add(manifest.to_string())
    }

    pub fn index(&self) -> String {
        json!({"schemaVersion": 2, "manifests": self.manifests}).to_string()
    }

    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let blobs =
            self.blobs.iter().map(|(digest, blob)| (format!("blobs/{}", digest.replace(':', "/")), blob.clone()));
        blobs.chain([("index.json".into(), self.index().into())]).collect()
    }

    /// Returns the name to ask for.
    pub fn save(&self, user: &User) -> &'static str {
        self.files().iter().for_each(|(path, bytes)| _ = user.write(&format!("layout/{path}"), bytes));
        "./layout"
    }

    pub fn archive(&self) -> Tar {
        self.files().iter().fold(Tar::default(), |tar, (path, bytes)| tar.file(path, bytes))
    }
}

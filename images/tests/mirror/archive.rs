//! A small Debian archive, signed with a key of its own and served on loopback.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use lzma_rust2::{XzOptions, XzWriter};
use pgp::composed::{CleartextSignedMessage, KeyType, SecretKeyParamsBuilder, SignedSecretKey};
use pgp::ser::Serialize;
use pgp::types::Password;
use rand::SeedableRng;
use rand::rngs::StdRng;
use ring::digest::{SHA256, digest};
use tar::{EntryType, Header};

pub struct Key(SignedSecretKey);

impl Key {
    pub fn new(seed: u64) -> Self {
        let mut parameters = SecretKeyParamsBuilder::default();
        parameters.key_type(KeyType::Ed25519Legacy).can_sign(true).primary_user_id("Archive".into());
        Self(parameters.build().unwrap().generate(&mut StdRng::seed_from_u64(seed)).unwrap())
    }

    pub fn public(&self) -> Vec<u8> {
        self.0.to_public_key().to_bytes().unwrap()
    }

    pub fn sign(&self, text: &str) -> Vec<u8> {
        let mut random = StdRng::seed_from_u64(0);
        let message = CleartextSignedMessage::sign(&mut random, text, &self.0.primary_key, &Password::empty());
        message.unwrap().to_armored_bytes(Default::default()).unwrap()
    }
}

pub fn sha256(content: &[u8]) -> String {
    hex::encode(digest(&SHA256, content))
}

fn xz(content: &[u8]) -> Vec<u8> {
    let mut writer = XzWriter::new(Vec::new(), XzOptions::with_preset(0)).unwrap();
    writer.write_all(content).unwrap();
    writer.finish().unwrap()
}

/// A path, its kind, and its content or its target.
pub type Entry<'a> = (&'a str, EntryType, &'a str);

pub fn deb(entries: &[Entry]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(path, kind, text) in entries {
        let mut header = Header::new_gnu();
        // `set_path` refuses the paths that some tests need.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        let (content, target) = if kind.is_file() { (text, "") } else { ("", text) };
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, content.as_bytes()).unwrap();
    }
    let mut deb = ar::Builder::new(Vec::new());
    for (name, content) in [("debian-binary", b"2.0\n".into()), ("data.tar.xz", xz(&tar.into_inner().unwrap()))] {
        deb.append(&ar::Header::new(name.into(), content.len() as u64), &content[..]).unwrap();
    }
    deb.into_inner().unwrap()
}

pub struct Package {
    pub name: &'static str,
    pub version: &'static str,
    pub depends: &'static str,
    pub deb: Vec<u8>,
}

#[derive(Default)]
pub struct Site {
    /// By path.
    pub files: BTreeMap<String, Vec<u8>>,
    /// How many transfers break off before one is whole.
    pub breaks: usize,
}

impl Site {
    /// `fields` begin the release.
    pub fn publish(&mut self, archive: &str, suite: &str, fields: &str, packages: &[Package], key: &Key) {
        let mut index = String::new();
        for Package { name, version, depends, deb } in packages {
            let path = format!("pool/{name}.deb");
            index += &format!("Package: {name}\nVersion: {version}\nDepends: {depends}\nFilename: {path}\n");
            index += &format!("Size: {}\nSHA256: {}\n\n", deb.len(), sha256(deb));
            self.files.insert(format!("/{archive}/{path}"), deb.clone());
        }
        let (index, path) = (xz(index.as_bytes()), "main/binary-amd64/Packages.xz");
        let sums = format!("MD5Sum:\n 00 1 {path}\nSHA256:\n {}  {} {path}", sha256(&index), index.len());
        self.files.insert(format!("/{archive}/dists/{suite}/InRelease"), key.sign(&format!("{fields}\n{sums}")));
        self.files.insert(format!("/{archive}/dists/{suite}/{path}"), index);
    }

    pub fn file(&mut self, path: &str) -> &mut Vec<u8> {
        self.files.get_mut(path).unwrap()
    }

    /// Returns its host and port. It serves until the tests end.
    pub fn serve(mut self) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || listener.incoming().for_each(|stream| self.answer(stream.unwrap())));
        address
    }

    fn answer(&mut self, mut stream: TcpStream) {
        let request = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let request = Vec::from_iter(request);
        let (status, mut body) = match self.files.get(request[0].split(' ').nth(1).unwrap()) {
            Some(content) => ("200 OK", &content[..]),
            None => ("404 Not Found", &[][..]),
        };
        let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
        if let Some(left) = self.breaks.checked_sub(1) {
            self.breaks = left;
            body = &body[..body.len() / 2];
        }
        // A client hangs up on a file that is too long.
        _ = stream.write_all(&[head.as_bytes(), body].concat());
    }
}

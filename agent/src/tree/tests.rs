use std::ffi::CString;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use super::*;
use crate::frame::{self, Kind};

fn c(path: impl AsRef<Path>) -> CString {
    CString::new(path.as_ref().as_os_str().as_bytes()).unwrap()
}

fn receive(to: &Path, name: &str, sender: impl FnOnce(UnixStream) + Send) -> Result<Tally, String> {
    let ((ours, theirs), mut room) = (UnixStream::pair().unwrap(), vec![0; ROOM]);
    std::thread::scope(|scope| {
        scope.spawn(|| sender(theirs));
        let mut transfer = Transfer::new(ours.as_fd(), &mut room);
        let result = transfer
            .receive(&c(to), &c(name), Receiver::Host(0o7022))
            .map(|()| transfer.tally)
            .map_err(|_| transfer.to_string());
        ours.shutdown(std::net::Shutdown::Both).unwrap();
        result
    })
}

fn copy(from: &Path, to: &Path, name: &str) -> Result<Tally, String> {
    receive(to, name, |peer| _ = Transfer::new(peer.as_fd(), &mut vec![0; ROOM]).send(&c(from)))
}

#[test]
fn a_tree_keeps_its_bytes_links_modes_and_times_and_lands_where_cp_puts_it() {
    let folder = tempfile::tempdir().unwrap();
    let (at, bytes) =
        (|path: &str| folder.path().join(path), Vec::from_iter((0..600_000u32).map(|it| (it % 251) as u8)));
    fs::create_dir_all(at("from/in/empty")).and_then(|()| fs::write(at("from/in/big"), &bytes)).unwrap();
    fs::set_permissions(at("from/in/big"), PermissionsExt::from_mode(0o4777)).unwrap();
    symlink("/nowhere", at("from/link")).and_then(|()| UnixListener::bind(at("from/socket"))).unwrap();
    let tally = Ok(Tally { files: 2, bytes: 600_000, skipped: 1 });
    let places = [
        ("new/deep", "from", "new/deep"),
        ("new", "from", "new/from"),
        ("new", "", "new"),
        ("made/", "from", "made/from"),
    ];
    for (to, name, found) in places {
        assert_eq!(copy(&at("from"), &at(to), name), tally);
        let (big, original) = (at(found).join("in/big"), at("from/in/big").metadata().unwrap());
        assert!(fs::read(&big).unwrap() == bytes && at(found).join("in/empty").is_dir());
        let about = big.metadata().unwrap();
        assert_eq!((about.mode() & 0o7777, about.modified().unwrap()), (0o755, original.modified().unwrap()));
        assert_eq!(fs::read_link(at(found).join("link")).unwrap(), Path::new("/nowhere"));
    }
    for (to, found) in [("renamed", "renamed"), ("renamed", "renamed"), ("new", "new/big"), ("other/", "other/big")] {
        assert_eq!(copy(&at("from/in/big"), &at(to), "big").map(|it| it.files), Ok(1));
        assert_eq!(fs::read(at(found)).unwrap(), bytes);
    }
    assert!(copy(&at("from"), &at("renamed"), "from").unwrap_err().contains("something of another kind"));
}

#[test]
fn no_sender_writes_outside_the_destination_or_leaves_half_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let (outside, into) = (folder.path().join("outside"), folder.path().join("into"));
    let entry = |kind, name: &str| (kind, [&[0xff, 1, 0, 0][..], &[0; 12], name.as_bytes(), b"\0"].concat());
    let (open, end) = (|name| entry(Kind::Folder, name), (Kind::End, Vec::new()));
    let file = |name: &str| vec![entry(Kind::File, name), (Kind::Data, b"new".into()), end.clone()];
    let link = |name: &str, to: &Path| entry(Kind::Link, &format!("{name}\0{}", to.display()));
    let cases = [
        (file("../../outside/kept"), "is no file or folder"),
        (file(outside.join("kept").to_str().unwrap()), "is no file or folder"),
        ([vec![open("..")], file("kept")].concat(), "is no file or folder"),
        ([vec![link("way", &outside), open("way")], file("kept")].concat(), "another kind"),
        ([vec![link("way", &outside), open("way/")], file("kept")].concat(), "is no file or folder"),
        ([vec![link("way", &outside.join("kept"))], file("way"), file("hard"), vec![end.clone()]].concat(), ""),
        (file("hard")[..2].into(), "the connection has ended"),
        (vec![open("deep"); 300], "levels deep"),
        (vec![(Kind::Data, vec![0; ROOM + 1])], "is no file or folder"),
    ];
    fs::create_dir(&outside).and_then(|()| fs::write(outside.join("kept"), "old")).unwrap();
    for (frames, cause) in cases {
        fs::create_dir_all(into.join("top"))
            .and_then(|()| fs::hard_link(outside.join("kept"), into.join("top/hard")))
            .unwrap();
        let frames = [open("../outside")].into_iter().chain(frames);
        let result =
            receive(&into, "top", |peer| frames.for_each(|(kind, payload)| _ = frame::send(&peer, kind, &payload)));
        assert!(
            result.clone().err().map_or(cause.is_empty(), |it| !cause.is_empty() && it.contains(cause)),
            "{result:?}"
        );
        assert_eq!(fs::read_to_string(into.join("top/hard")).unwrap(), if cause.is_empty() { "new" } else { "old" });
        assert_eq!(fs::read_to_string(outside.join("kept")).unwrap(), "old");
        assert_eq!([folder.path(), &outside, &into].map(|it| fs::read_dir(it).unwrap().count()), [2, 1, 1]);
        assert!(
            fs::read_dir(into.join("top")).unwrap().all(|it| !it.unwrap().file_name().as_bytes().ends_with(b"partial"))
        );
        fs::remove_dir_all(&into).unwrap();
    }
}

#[test]
fn a_link_that_an_earlier_copy_may_have_left_is_no_destination() {
    let folder = tempfile::tempdir().unwrap();
    let at = |path: &str| folder.path().join(path);
    fs::create_dir(at("outside")).and_then(|()| fs::write(at("outside/kept"), "old")).unwrap();
    fs::write(at("new"), "new").unwrap();
    for (name, target) in [("to-file", "outside/kept"), ("to-folder", "outside")] {
        symlink(target, at(name)).unwrap();
        assert!(copy(&at("new"), &at(name), "kept").unwrap_err().contains("is a symbolic link"));
    }
    assert_eq!(fs::read_to_string(at("outside/kept")).unwrap(), "old");
    let link = [&[0; ENTRY + 1][..], b"outside\0"].concat();
    assert!(receive(&at("planted"), "", |peer| _ = frame::send(&peer, Kind::Link, &link)).is_err());
    assert!(at("planted").symlink_metadata().is_err());
}

#[test]
fn zeros_take_no_room() {
    let folder = tempfile::tempdir().unwrap();
    let [from, to] = ["from", "to"].map(|name| folder.path().join(name));
    let bytes = [vec![0; 4 << 20], vec![1], vec![0; 4 << 20]].concat();
    fs::write(&from, &bytes).unwrap();
    copy(&from, &to, "").unwrap();
    assert!(fs::read(&to).unwrap() == bytes && to.metadata().unwrap().blocks() * 512 < 1 << 20);
}

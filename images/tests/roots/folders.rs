//! Roots from folders, and the cache's list.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, XattrFlags, mknodat, setxattr};
use serde_json::json;

use crate::forge::noise;
use crate::reader::{outline, read};
use crate::registry::{program, run};
use crate::user::{User, root_of};

tests![
    fsck_extracts_what_the_folder_holds,
    attributes_are_kept_and_the_user_becomes_root,
    each_change_replaces_the_image,
    the_cache_is_left_out,
    callers_at_once_share_one_image,
    a_damaged_cache_heals,
    images_are_listed_and_removed,
];

fn fsck_extracts_what_the_folder_holds() {
    let user = User::new();
    for length in [0, 1, 4095, 4096, 4097, 1 << 18, 3_000_001] {
        user.write(&format!("in/sizes/{length}"), noise(0, length));
    }
    // Directories on both sides of what fits beside an inode and in a block, with names that sort before `.`.
    for count in [245, 250, 251, 254, 255, 256, 900] {
        (0..count).for_each(|index| _ = user.write(&format!("in/{count}/!{index:03}"), ""));
    }
    for length in [1, 4031, 4032, 4033, 4095] {
        symlink("t".repeat(length), user.path(&format!("in/link-{length}"))).unwrap();
    }
    let root = user.root("folder", "in");
    assert_eq!(read(&root).len(), 1 + 8 + 7 + 2411 + 5);
    run(program("fsck.erofs").arg(format!("--extract={}", user.path("out").display())).arg(&root.path));
    run(Command::new("diff").args(["-r", "--no-dereference"]).args([user.path("in"), user.path("out")]));
}

fn attributes_are_kept_and_the_user_becomes_root() {
    // A tmpfs may have no extended attributes.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [file, link, pipe, socket] = ["file", "link", "pipe", "socket"].map(|name| folder.path().join(name));
    fs::write(&file, "x").and_then(|()| fs::hard_link(&file, link)).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(0o4750)).unwrap();
    setxattr(&file, "user.note", b"a\0\nb", XattrFlags::empty()).unwrap();
    mknodat(CWD, pipe, FileType::Fifo, Mode::RUSR, 0).unwrap();
    let (user, directory) = (User::new(), File::open(&folder).unwrap());
    let short = format!("/proc/self/fd/{}/socket", std::os::fd::AsRawFd::as_raw_fd(&directory));
    UnixListener::bind(short).unwrap();
    let files = read(&user.root("folder", folder.path()));
    assert!(socket.exists());
    assert_eq!(outline(&files), ["file=x", "link=x", "pipe"]);
    let (found, about) = (&files["file"], file.metadata().unwrap());
    assert_eq!((found.mode, found.owner, found.links, found.nid), (0o104750, (0, 0), 2, files["link"].nid));
    assert_eq!(found.modified, (about.mtime(), about.mtime_nsec() as usize));
    assert_eq!(found.xattrs, [("user.note".into(), b"a\0\nb".into())]);
    setxattr(&file, "user.note", b"new", XattrFlags::empty()).unwrap();
    assert_eq!(read(&user.root("folder", folder.path()))["file"].xattrs[0].1, b"new");
}

fn each_change_replaces_the_image() {
    let user = User::new();
    let file = user.write("in/sub/a", "0");
    let modified = file.metadata().unwrap().modified().unwrap();
    for round in 1..=5 {
        fs::write(&file, round.to_string()).and_then(|()| File::open(&file)?.set_modified(modified)).unwrap();
        let root = user.root("folder", "in");
        assert_eq!(outline(&read(&root)), ["sub/".into(), format!("sub/a={round}")]);
        user.finds("folder", user.path("in/sub/.."), &root);
        assert_eq!(user.cached("erofs"), 1);
    }
    user.refuses("folder", "in/sub/a", "it is not a folder");
    user.refuses("folder", "absent", "No such file");
}

fn the_cache_is_left_out() {
    let user = User::new();
    user.write("a", "1");
    let root = user.root("folder", ".");
    assert_eq!(outline(&read(&root)), [".cache/", ".cache/bellows/", "a=1"]);
    user.finds("folder", ".", &root);
    user.refuses("folder", root.path.parent().unwrap(), "it is the cache");
}

fn callers_at_once_share_one_image() {
    let user = User::new();
    user.write("in/a", noise(0, 1 << 20));
    let roots = [(); 6].map(|()| user.start("folder", "in")).map(root_of);
    assert!(roots.iter().all(|root| *root == roots[0]) && read(&roots[0])["a"].data == noise(0, 1 << 20));
    assert_eq!(["erofs", "json", "part"].map(|kind| user.cached(kind)), [1, 1, 0]);
}

fn a_damaged_cache_heals() {
    let user = User::new();
    user.write("in/a", "1");
    let root = user.root("folder", "in");
    for name in ["nameless.erofs", "abandoned.part", "torn.json"] {
        fs::write(root.path.with_file_name(name), "{").unwrap();
    }
    fs::remove_file(&root.path).unwrap();
    assert_eq!(user.call("list", ""), json!([]));
    assert_eq!(outline(&read(&user.root("folder", "in"))), ["a=1"]);
    fs::remove_file(&root.path).and_then(|()| fs::write(&root.path, "overwritten")).unwrap();
    assert_eq!(outline(&read(&user.root("folder", "in"))), ["a=1"]);
    assert_eq!(["erofs", "json", "part"].map(|kind| user.cached(kind)), [1, 1, 0]);
}

fn images_are_listed_and_removed() {
    let user = User::new();
    assert_eq!(user.call("list", ""), json!([]));
    let [first, second] = ["first", "second"].map(|name| {
        user.write(&format!("{name}/a"), name);
        user.root("folder", name)
    });
    user.refuses("remove", "", "the cache has no image");
    user.refuses("remove", "third", "the cache has no image");
    fs::remove_dir_all(user.path("first")).unwrap();
    assert_eq!(user.call("remove", "first/")["id"], first.id);
    let listed = user.call("list", "");
    let made = &listed[0]["made"];
    let names = [user.path("second")];
    assert_eq!(listed, json!([{"id": second.id, "names": names, "bytes": 2 << 20, "path": second.path, "made": made}]));
    assert_eq!(user.call("remove", &second.id[..8]), listed[0]);
    assert_eq!(["erofs", "json"].map(|kind| user.cached(kind)), [0, 0]);
}

//! What the entries of layers make of the tree.

use std::fs;

use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tar::EntryType;

use crate::forge::{Image, Tar, gzip, noise};
use crate::reader::{Files, outline, read};
use crate::registry::{program, run};
use crate::user::User;

tests![
    whiteouts_hide_only_lower_layers,
    an_opaque_marker_works_wherever_it_stands,
    a_later_entry_replaces_any_kind,
    hard_links_share_an_inode_until_one_is_replaced,
    owners_modes_times_and_devices_are_kept,
    extended_attributes_are_kept_but_for_the_overlays,
    no_entry_reaches_outside_the_root,
    wrong_entries_are_refused,
    replaced_data_leaves_the_image,
    every_compression_gives_the_same_bytes,
];

fn stacked(layers: impl IntoIterator<Item = Tar>) -> Files {
    let user = User::new();
    read(&user.root("missing", Image::of(layers).layout().save(&user)))
}

fn outline_of(layers: &[&[&str]]) -> Vec<String> {
    outline(&stacked(layers.iter().map(|entries| Tar::of(entries))))
}

fn whiteouts_hide_only_lower_layers() {
    let lower = ["gone=1", "kept=2", "tree/a/b=3", "again=4", "mixed/old=5", "usr/lib/x=6", "lib->usr/lib"];
    let upper = [".wh.gone", ".wh.tree", "tree/.wh.a", "again=7", ".wh.again", "mixed/new=8", ".wh.mixed", "lib/.wh.x"];
    let found = outline_of(&[&lower, &upper, &[".wh.never", ".wh..wh.plnk/1=9"]]);
    assert_eq!(found, ["again=7", "kept=2", "lib->usr/lib", "mixed/", "mixed/new=8", "usr/", "usr/lib/"]);
    assert_eq!(outline_of(&[&["a/x=1", "b/x=2"], &["a->b", "a/.wh.x"]]), ["a->b", "b/", "b/x=2"]);
}

fn an_opaque_marker_works_wherever_it_stands() {
    for position in 0..=2 {
        let mut upper = vec!["d/new=4", "d/sub/new=5"];
        upper.insert(position, "d/.wh..wh..opq");
        let found = outline_of(&[&["d/old=1", "d/sub/old=2", "other=3"], &upper]);
        assert_eq!(found, ["d/", "d/new=4", "d/sub/", "d/sub/new=5", "other=3"]);
    }
    assert_eq!(outline_of(&[&["a=1"], &[".wh..wh..opq", "b=2"], &["c=3", ".wh..wh..opq"]]), ["c=3"]);
}

fn a_later_entry_replaces_any_kind() {
    let lower = ["dir/x=1", "file=2", "link->kept", "kept/x=3", "to-file->kept/x"];
    let found = outline_of(&[&lower, &["dir=4", "file/", "link/", "link/y=5", "kept/", "to-file=6"]]);
    assert_eq!(found, ["dir=4", "file/", "kept/", "kept/x=3", "link/", "link/y=5", "to-file=6"]);
}

fn hard_links_share_an_inode_until_one_is_replaced() {
    let files = stacked([Tar::of(&["a=old", "b=>a", "c=>/a", "d/e/"]), Tar::of(&["a=new", "d/f=>./b", ".wh.c"])]);
    assert_eq!(outline(&files), ["a=new", "b=old", "d/", "d/e/", "d/f=old"]);
    assert_eq!(files["b"], files["d/f"]);
    assert_eq!(["", "a", "b", "d", "d/e"].map(|path| files[path].links), [3, 1, 2, 3, 2]);
}

fn owners_modes_times_and_devices_are_kept() {
    let device = |tar: Tar, kind, path, major, minor| {
        tar.add(kind, path, b"", |it| it.set_device_major(major).and_then(|()| it.set_device_minor(minor)).unwrap())
    };
    let tar = Tar::default().add(EntryType::Directory, "./", b"", |it| it.set_mode(0o1777));
    let tar = tar.add(EntryType::Regular, "su", b"x", |it| {
        it.set_mode(0o6751);
        it.set_uid(70_000);
        it.set_gid(5);
        it.set_mtime(1 << 33);
    });
    let tar = tar.pax("uid", b"4000000000").pax("mtime", b"-1.25").pax("path", b"pax").and("ignored");
    let tar = device(device(tar, EntryType::Char, "tty", 300, 70_000), EntryType::Block, "disk", 8, 1);
    let tar = device(tar, EntryType::Char, "whiteout", 0, 0).add(EntryType::Fifo, "pipe", b"", |_| ());
    let files = stacked([tar]);
    assert_eq!(outline(&files), ["disk", "pax=", "pipe", "su=x", "tty"]);
    let modes = ["", "su", "tty", "disk", "pipe"].map(|path| files[path].mode);
    assert_eq!(modes, [0o41777, 0o106751, 0o20644, 0o60644, 0o10644]);
    assert_eq!((files["su"].owner, files["su"].modified), ((70_000, 5), (1 << 33, 0)));
    assert_eq!((files["pax"].owner, files["pax"].modified), ((4_000_000_000, 0), (-2, 750_000_000)));
    assert_eq!((files["tty"].device, files["disk"].device), (0x1111_2c70, 0x801));
}

fn extended_attributes_are_kept_but_for_the_overlays() {
    let kept = [
        ("security.capability", b"\x01\0\0\x02\n=\0\n".to_vec()),
        ("system.posix_acl_access", b"\x02\0\0\0".to_vec()),
        ("trusted.large", noise(0, 9000)),
        ("user.empty", Vec::new()),
    ];
    let tar = kept.iter().fold(Tar::default(), |tar, (name, value)| tar.xattr(name, value));
    let tar = tar.xattr("trusted.overlay.redirect", b"/etc").xattr("com.apple.x", b"y").and("d/");
    let files = stacked([tar.xattr("trusted.overlay.opaque", b"y").and("d/e/").and("d/e/f=1")]);
    assert_eq!(files["d"].xattrs, kept.map(|(name, value)| (name.to_owned(), value)));
    assert_eq!((files["d/e"].xattrs.len(), outline(&files).len()), (0, 3));
}

fn no_entry_reaches_outside_the_root() {
    let user = User::new();
    let victim = user.write("outside/victim", "safe");
    let outside = victim.parent().unwrap().to_str().unwrap();
    let entries = [
        format!("{outside}/victim=absolute"),
        format!("door->{outside}"),
        format!("stairs->../../../../../..{outside}"),
        "door/one=1".into(),
        "stairs/sub/../two=2".into(),
        "copy=>door/victim".into(),
    ];
    let layers = [Tar::of(&entries.each_ref().map(String::as_str)), Tar::of(&["stairs/.wh.victim"])];
    let found = outline(&read(&user.root("missing", Image::of(layers).layout().save(&user))));
    let files = Vec::from_iter(found.iter().filter(|line| line.contains('=')).map(|it| it.replace(&outside[1..], "~")));
    assert_eq!(files, ["copy=absolute", "~/one=1", "~/two=2"]);
    for (entry, words) in [
        ("../outside/victim=x", "leads outside the root"),
        ("/a/../../outside/victim=x", "leads outside the root"),
        ("copy=>../outside/victim", "leads outside the root"),
        (&format!("copy=>{outside}/victim"), "a file that the image does not have"),
        ("a/.wh...", "a whiteout for no file"),
    ] {
        user.refuses("missing", Image::of([Tar::of(&[entry])]).layout().save(&user), words);
    }
    assert_eq!((fs::read(&victim).unwrap(), fs::read_dir(outside).unwrap().count()), (b"safe".into(), 1));
}

fn wrong_entries_are_refused() {
    let user = User::new();
    let whole = Tar::default().file("a", &[1; 2000]).0;
    for (tar, words) in [
        (Tar::of(&["d/", "d/loop=>d"]), "hard link to a directory"),
        (Tar::of(&["a=1", "a/b=2"]), "\"a\" is not a directory"),
        (Tar::of(&[".->/etc"]), "the root must be a directory"),
        (Tar::of(&["a->"]), "its target is no path"),
        (Tar::default().pax("path", b"a\0b").and("c"), "a zero byte"),
        (Tar::default().pax("uid", b"4294967296").and("c"), "owner is out of range"),
        (Tar::default().add_plain(EntryType::XHeader, b"0 a=b\n").and("c"), "PAX header is damaged"),
        (Tar::default().add(EntryType::new(b'Z'), "c", b"", |_| ()), "type 'Z' is unknown"),
        (Tar(whole[..1500].into()), "ends early"),
        (Tar(noise(0, 1024)), "no tar archive"),
        (Tar(b"\xfd7zXZ\0 and more".into()), "xz"),
    ] {
        user.refuses("missing", Image::of([tar]).layout().save(&user), words);
    }
}

fn replaced_data_leaves_the_image() {
    let user = User::new();
    let (secret, moved) = (b"secret! ".repeat(600_000), [noise(1, 300_001), vec![0; 600_000]].concat());
    let lower = Tar::of(&["first=1"]).file("secret", &secret).file("moved", &moved).file("changed", &secret);
    let root = user.root("missing", Image::of([lower, Tar::of(&[".wh.secret", "changed=2"])]).layout().save(&user));
    let image = fs::read(&root.path).unwrap();
    assert!(image.len() == 2 << 20 && !image.windows(7).any(|bytes| bytes == b"secret!"));
    assert_eq!(read(&root).len(), 4);
    run(program("fsck.erofs").arg(format!("--extract={}", user.path("out").display())).arg(&root.path));
    let extracted = ["first", "moved", "changed"].map(|name| fs::read(user.path("out").join(name)).unwrap());
    assert!(extracted == [b"1".into(), moved, b"2".into()]);
}

fn every_compression_gives_the_same_bytes() {
    let data = noise(2, 400_000);
    let plain = Image::of([Tar::default().file("data", &data).and("last=1")]);
    let (front, back) = plain.layers[0].split_at(200_123);
    let zstd = |bytes: &[u8]| compress_to_vec(bytes, CompressionLevel::Fastest);
    let skippable = b"\x50\x2a\x4d\x18\x03\0\0\0abc".to_vec();
    let forms = [
        plain.layers[0].clone(),
        [gzip(front), gzip(back)].concat(),
        [skippable.clone(), zstd(front), skippable.clone(), zstd(back), skippable].concat(),
    ];
    let images = forms.map(|layer| {
        let user = User::new();
        let root = user.root("missing", Image { layers: vec![layer], ..plain.clone() }.layout().save(&user));
        assert!(read(&root)["data"].data == data);
        (fs::read(root.path).unwrap(), root.id)
    });
    assert!(images.iter().all(|image| *image == images[0]));
}

//! Each limit refuses by its name. Where a size is only claimed, no data follows, so the claim alone must do.

use std::fs::File;

use serde_json::json;
use tar::EntryType;

use crate::forge::{Image, Tar, gzip};
use crate::reader::read;
use crate::user::User;

tests![of_one_entry, of_a_whole_tree, of_documents, of_archives_and_folders, the_longest_names_pass];

fn claiming(kind: EntryType, bytes: u64) -> Tar {
    Tar::default().add(kind, "big", b"", |header| header.set_size(bytes))
}

fn refuses(layers: impl IntoIterator<Item = Tar>, words: &str) {
    let user = User::new();
    user.refuses("missing", Image::of(layers).layout().save(&user), words);
}

fn of_one_entry() {
    refuses([claiming(EntryType::Regular, (32 << 30) + 1)], "limit of 32 GiB");
    refuses([Tar::default().pax("size", u64::MAX.to_string().as_bytes()).and("big")], "limit of 32 GiB");
    refuses([claiming(EntryType::XHeader, 1 << 20)], "headers exceed the limit of 1 MiB");
    refuses([claiming(EntryType::GNULongName, u64::MAX)], "headers exceed the limit of 1 MiB");
    refuses([(0..1025).fold(Tar::default(), |tar, _| tar.pax("comment", b"x"))], "headers exceed the limit");
    refuses([claiming(EntryType::GNUSparse, 0)], "sparse entries");
    refuses([Tar::default().pax("GNU.sparse.realsize", b"99999999999").and("big")], "sparse entries");
    refuses([Tar::of(&[&"n".repeat(256)])], "name is longer than the limit of 255");
    refuses([Tar::of(&[&"d/".repeat(2048)])], "path is longer than the limit of 4095");
    refuses([Tar::of(&[&format!("a->{}", "t".repeat(4096))])], "target is longer than the limit of 4095");
    refuses([Tar::default().xattr("user.a", &[1; 64 << 10]).and("a")], "attributes exceed the limit of 64 KiB");
    refuses([Tar::of(&["a->b", "b->a", "a/c"])], "limit on symbolic links");
}

fn of_a_whole_tree() {
    let deep = |tar: Tar, index| tar.and(&format!("{index}/{}", "d/".repeat(2000)));
    refuses([(0..500).fold(Tar::default(), deep)], "more entries than the limit of 1000000");
    refuses([Tar::of(&["a=1"]), claiming(EntryType::Regular, 32 << 30)], "limit of 32 GiB");
    let maze = Tar::of(&[&format!("a->{}", "./".repeat(2000))]).0;
    let walks = Tar::of(&[&format!("{}b", "a/".repeat(40))]).0.repeat(400);
    refuses([Tar([maze, walks].concat())], "more names than the limit of 32000000");
    refuses([Tar(vec![0; 17 << 20])], "follows the end of the archive");
    refuses(vec![Tar::of(&["a"]); 501], "more layers than the limit of 500");
    let user = User::new();
    for (piece, count, words) in [
        (Tar::default().xattr("user.a", &[1; 60_000]).and("a"), 5000, "more than the limit of 256 MiB"),
        (Tar(Tar::of(&[".wh.a"]).0.repeat(1000)), 1001, "more entries than the limit of 1000000"),
    ] {
        let bomb = Image { layers: vec![gzip(&piece.0).repeat(count)], ..Image::of([piece]) };
        user.refuses("missing", bomb.layout().save(&user), words);
    }
}

fn of_documents() {
    let user = User::new();
    let mut image = Image::of([Tar::of(&["a"])]);
    let mut layout = image.layout();
    let config = layout.add(image.config.to_string());
    let huge = json!({"digest": config["digest"], "size": 33u64 << 30});
    layout.manifests = vec![layout.add(json!({"config": config, "layers": [huge]}).to_string())];
    user.refuses("missing", layout.save(&user), "limit of 32 GiB");
    (0..4).for_each(|_| layout.manifests = vec![layout.add(layout.index())]);
    user.refuses("missing", layout.save(&user), "nested deeper than the limit of 4");
    image.config["comment"] = "x".repeat(4 << 20).into();
    user.refuses("missing", image.layout().save(&user), "its configuration: it is larger than the limit of 4 MiB");
    File::create(user.path("layout/index.json")).unwrap().set_len(1 << 40).unwrap();
    user.refuses("missing", "./layout", "index.json: it is larger than the limit of 4 MiB");
}

fn of_archives_and_folders() {
    let user = User::new();
    user.refuses("missing", user.write("a.tgz", gzip(&claiming(EntryType::Regular, 33 << 30).0)), "limit of 32 GiB");
    user.refuses("missing", user.write("a.tar", claiming(EntryType::XHeader, 1 << 40).0), "limit of 1 MiB");
    File::create(user.write("folder/sparse", "")).unwrap().set_len(33 << 30).unwrap();
    user.refuses("folder", "folder", "limit of 32 GiB");
}

fn the_longest_names_pass() {
    let user = User::new();
    let (name, target) = ("n".repeat(255), "t".repeat(4095));
    let tar = Tar::of(&[&format!("{name}->{target}")]);
    let files = read(&user.root("missing", Image::of([tar]).layout().save(&user)));
    assert_eq!(files[&name].data, target.as_bytes());
}

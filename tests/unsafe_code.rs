//! The workspace denies `unsafe`. This holds the exceptions against their list in the manual.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Links lead to source that is found anyway.
fn sources(folder: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, kind) = (entry.path(), entry.file_type().unwrap());
        if kind.is_dir() && !path.join("CACHEDIR.TAG").exists() {
            sources(&path, found);
        } else if kind.is_file() && path.extension().is_some_and(|extension| extension == "rs") {
            found.push(path);
        }
    }
}

#[test]
fn only_the_listed_modules_allow_it() {
    let (root, mut files) = (Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap(), Vec::new());
    let manual = fs::read_to_string(root.join("docs/correctness.md")).unwrap();
    let table = manual.split_once("## Unsafe code").unwrap().1.lines().filter_map(|line| line.strip_prefix("| `"));
    let listed: BTreeSet<_> = table.map(|row| row.split_once('`').unwrap().0).collect();

    sources(root, &mut files);
    let mut used = BTreeSet::new();
    for file in files.iter().filter(|file| !file.ends_with(file!())) {
        // The programs that run in guests are outside the workspace's lints.
        let text = fs::read_to_string(file).unwrap();
        if text.contains("unsafe_code") || text.contains("unsafe {") {
            let file = file.strip_prefix(root).unwrap();
            let module = listed.iter().find(|module| file.starts_with(module));
            used.insert(*module.unwrap_or_else(|| panic!("{file:?} allows unsafe code, and is not listed")));
        }
    }
    assert_eq!(used, listed);
}

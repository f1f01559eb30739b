//! Somebody with a home folder, who calls the library.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use bellows_confine::process::one_line;
use bellows_images::roots::{self, Process, Pull, Root};
use serde_json::{Value, json};
use tempfile::TempDir;

const CALL: &str = "BELLOWS_TEST_CALL";

pub fn call_if_asked() {
    let Ok(call) = std::env::var(CALL) else { return };
    let name = std::env::args_os().nth(1).unwrap();
    let told = |root: Root| json!((root.path, root.id, root.process));
    let result = match &*call {
        "folder" => Root::of_folder(name.as_ref()).map(told),
        "missing" => Root::of_image(&name, Pull::Missing).map(told),
        "always" => Root::of_image(&name, Pull::Always).map(told),
        "never" => Root::of_image(&name, Pull::Never).map(told),
        "list" => roots::list().map(|images| json!(images)),
        "remove" => roots::remove(name.to_str().unwrap()).map(|image| json!(image)),
        other => panic!("{other}"),
    };
    // A thread that has been joined may still be listed for a moment.
    let mut pauses = (0..300).map(|round| std::thread::sleep(Duration::from_millis(round.min(10))));
    assert!(pauses.any(|()| fs::read_dir("/proc/self/task").unwrap().count() == 1), "a thread outlives the call");
    println!("{}", json!(result.map_err(|error| one_line(&*error))));
    std::process::exit(0)
}

pub fn answer(child: Child) -> Result<Value, String> {
    let done = child.wait_with_output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    serde_json::from_slice(&done.stdout).unwrap()
}

pub fn root_of(child: Child) -> Root {
    let (path, id, process): (_, _, Process) = serde_json::from_value(answer(child).unwrap()).unwrap();
    Root { path, id, process }
}

pub struct User {
    home: TempDir,
    pub variables: Vec<(&'static str, String)>,
}

impl User {
    pub fn new() -> Self {
        Self { home: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().canonicalize().unwrap().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, content)).unwrap();
        path
    }

    pub fn start(&self, call: &str, name: impl AsRef<OsStr>) -> Child {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env_clear().env(CALL, call).env("HOME", self.home.path()).envs(self.variables.clone());
        command.arg(name).current_dir(&self.home).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn call(&self, call: &str, name: impl AsRef<OsStr>) -> Value {
        answer(self.start(call, name)).unwrap()
    }

    pub fn root(&self, call: &str, name: impl AsRef<OsStr>) -> Root {
        root_of(self.start(call, name))
    }

    /// The call fails with these words, and adds no image and no part of one.
    #[track_caller]
    pub fn refuses(&self, call: &str, name: impl AsRef<OsStr>, words: &str) {
        let before = (self.cached("erofs"), self.cached("json"));
        let said = answer(self.start(call, name)).expect_err(words);
        assert!(said.contains(words), "{said:?} lacks {words:?}");
        assert_eq!(((self.cached("erofs"), self.cached("json")), self.cached("part")), (before, 0));
    }

    fn cache_files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(".cache/bellows/roots-1")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// Counts the cache's files of one kind.
    pub fn cached(&self, extension: &str) -> usize {
        self.cache_files().iter().filter(|path| path.extension() == Some(extension.as_ref())).count()
    }

    /// The call gives `root`, and would have made the lock again if it had set out to change the cache.
    #[track_caller]
    pub fn finds(&self, call: &str, name: impl AsRef<OsStr>, root: &Root) {
        let _ = fs::remove_file(root.path.with_file_name("lock"));
        let state = |path: &Path| path.metadata().map(|it| (path.to_owned(), it.ino(), it.ctime_nsec())).unwrap();
        let all = || std::collections::BTreeSet::from_iter(self.cache_files().iter().map(|path| state(path)));
        let before = all();
        assert_eq!((&self.root(call, name), all()), (root, before));
    }
}

//! Guests that are started with `--detach`, and reached by their names.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use bellows_tests::Api;
use serde_json::Value;
use tempfile::TempDir;

use crate::lab::{bellows, scratch, shelved};

/// A folder with a cache of its own. Its guests end with it.
pub struct Sandbox(pub TempDir);

/// What a command has done.
#[derive(Debug)]
pub struct Done {
    pub status: i32,
    pub bytes: Vec<u8>,
    pub errors: String,
}

impl Done {
    pub fn text(&self) -> &str {
        str::from_utf8(&self.bytes).unwrap()
    }

    /// A JSON object for each line.
    pub fn objects(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub fn finish(command: &mut Command, input: &[u8]) -> Done {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let done = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    Done { status: done.status.code().unwrap(), bytes: done.stdout, errors: String::from_utf8(done.stderr).unwrap() }
}

impl Sandbox {
    pub fn new() -> Self {
        Self(scratch())
    }

    pub fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// With the folders on its way.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.at(name).parent().unwrap()).and_then(|()| fs::write(self.at(name), content)).unwrap();
    }

    /// What follows ` $ ` is a line for a shell, which is then the command's program.
    pub fn command(&self, line: &str) -> Command {
        let (words, script) = line.split_once(" $ ").map_or((line, None), |(words, script)| (words, Some(script)));
        let (kernel, initrd) = (shelved("kernel"), shelved("initrd"));
        let run = format!("run --kernel {} --initrd {} --memory 160M", kernel.display(), initrd.display());
        let mut command = bellows(&self.0, &words.strip_prefix("run").map_or(words.into(), |rest| run + rest));
        command.env("BELLOWS_CACHE_DIR", self.at("cache")).args(script.iter().flat_map(|it| ["--", "sh", "-c", it]));
        command
    }

    pub fn attempt(&self, line: &str) -> Done {
        finish(&mut self.command(line), &[])
    }

    /// The output of a line that must succeed.
    #[track_caller]
    pub fn say(&self, line: &str) -> String {
        let done = self.attempt(line);
        assert_eq!(done.status, 0, "{line}: {}{}", done.text(), done.errors);
        done.text().trim_end().into()
    }

    #[track_caller]
    pub fn assert_fails(&self, line: &str, status: i32, cause: &str) {
        let done = self.attempt(line);
        assert!(done.status == status && done.errors.contains(cause), "{line}: {} {}", done.status, done.errors);
    }

    pub fn api(&self, id: &str) -> Api {
        Api::connect(&self.at(&format!("{id}.sock")))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let _ = self.command("stop --all").output();
    }
}

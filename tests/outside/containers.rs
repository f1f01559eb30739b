//! The README's first lines, with Debian's Python in an image that a registry serves on loopback.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use bellows_confine::folders;
use bellows_images::debian::Apt;
use bellows_tests::registry::{Registry, make_image, run};
use bellows_tests::{default_guest, eventually};
use serde_json::{Value, json};

use super::{BELLOWS, Desk};

const PREPARE: &str = "import os, pathlib
pathlib.Path('out').mkdir()
pathlib.Path('out/squares').write_text(str([n * n for n in range(int(os.environ['N']))]))
print('prepared as', os.environ['FLAVOUR'])
";
const ATTEMPT: &str = "import os, sys
index = int(os.environ['BELLOWS_CLONE_INDEX'])
with open('out/squares', 'r+') as file:
    print(index, file.read())
    file.write('changed')
sys.exit('unlucky' if index == 5 else 0)
";

/// Debian's Python with its test suite, and all that those need.
fn python() -> PathBuf {
    let download = |into: &Path, scratch: &Path| {
        let packages = ["coreutils", "dash", "python-is-python3", r"?name(^libpython3\.[0-9]+-testsuite$)"];
        Apt::new(scratch)?.unpack_root("Python", &packages, into)?;
        // As its installation would.
        let mut compile = Command::new(into.join("usr/bin/python3"));
        compile.args(["-m", "compileall", "-q", "-f", "--invalidation-mode", "unchecked-hash"]);
        run(compile.args(["-x", "/test/(?!support|libregrtest)|/tests/"]).arg(into.join("usr/lib")));
        Ok(())
    };
    folders::cached("python-root-1", download).expect("Python cannot be downloaded")
}

/// A desk with a cache that has the default guest and the emulated host, and no image.
struct Project {
    desk: Desk,
    home: tempfile::TempDir,
}

impl Project {
    fn new() -> Self {
        let project = Self { desk: Desk::new(), home: tempfile::tempdir().unwrap() };
        default_guest(BELLOWS.as_ref());
        bellows_emulator::Assets::prepare(None).unwrap();
        fs::create_dir(project.at("cache")).unwrap();
        for entry in fs::read_dir(folders::cache().unwrap()).unwrap().map(Result::unwrap) {
            if !["roots", "lock", "unfinished"].iter().any(|it| entry.file_name().to_string_lossy().starts_with(it)) {
                symlink(entry.path(), project.at("cache").join(entry.file_name())).unwrap();
            }
        }
        project
    }

    fn at(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// Its status, output and errors.
    fn bellows(&self, words: &str) -> (i32, String, String) {
        let mut command = self.desk.bellows(words);
        for (name, folder) in [("BELLOWS_CACHE_DIR", "cache"), ("BELLOWS_RUNTIME_DIR", ""), ("DOCKER_CONFIG", "docker")]
        {
            command.env(name, self.at(folder));
        }
        let done = command.stdin(Stdio::null()).output().unwrap();
        let [output, errors] = [done.stdout, done.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (done.status.code().unwrap(), output, errors)
    }

    #[track_caller]
    fn output(&self, words: &str) -> String {
        let (status, output, errors) = self.bellows(words);
        assert_eq!(status, 0, "{words}: {output}{errors}");
        output
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        self.bellows("stop --all");
    }
}

#[test]
fn an_image_runs_forks_and_gives_its_results() {
    let project = Project::new();
    let (layout, here) = (project.at("layout"), project.desk.0.path());
    make_image(&layout, "python", &[&python()], &["--config.env=FLAVOUR=debian", "--config.cmd=python"]);
    let [open, closed] = [("open", false), ("closed", true)].map(|(name, it)| Registry::start(&project.at(name), it));
    let [public, private] = [&open, &closed].map(|registry| registry.push(&layout, "python", "python:3", &[]));
    fs::write(here.join("prepare.py"), PREPARE).unwrap();
    fs::write(here.join("attempt.py"), ATTEMPT).unwrap();

    let start = format!("run --image {public} --copy .:/src --workdir /src --detach --name warm -- sleep infinity");
    assert_eq!(project.output(&start), "warm\n");
    assert_eq!(project.output("exec --id warm --env N=3 -- python prepare.py"), "prepared as debian\n");
    let (status, output, errors) = project.bellows("fork --id warm --count 8 --json -- python attempt.py");
    let found = output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let found = Vec::from_iter(found.map(|it| json!([it["index"], it["status"], it["stdout"], it["stderr"]])));
    let expected = (0..8).map(|index| {
        let (status, errors) = if index == 5 { (1, "unlucky\n") } else { (0, "") };
        json!([index, status, format!("{index} [0, 1, 4]\n"), errors])
    });
    assert_eq!((status, found), (1, expected.collect()), "{errors}");
    project.output("cp warm:/src/out .");
    assert_eq!(fs::read_to_string(here.join("out/squares")).unwrap(), "[0, 1, 4]");
    assert!(project.bellows("logs --id warm").2.contains("running on the emulated host"));
    assert_eq!(project.output("status --json").lines().count(), 9);
    project.output("stop --all");
    eventually("every guest has ended", || project.bellows("logs --id warm").2.contains("has ended"));
    assert_eq!(project.bellows("status --json").1, "");

    let suite = format!("run --image {private} -- python -m test test_errno test_fcntl test_stat test_mmap test_zlib");
    let (status, _, errors) = project.bellows(&suite);
    assert!(status == 1 && errors.contains("docker login"), "{errors}");
    closed.log_in(&project.at("docker"));
    assert!(project.output(&suite).contains("All 5 tests OK"));

    let listed: Value = serde_json::from_str(&project.output("images --json")).unwrap();
    assert_eq!(listed["names"].as_array().unwrap().len(), 2, "{listed}");
    project.output(&format!("images --remove {public}"));
    assert_eq!(project.output("images --json"), "");
}

//! What is refused on this machine, before any guest or emulator starts.

use std::fs;
use std::path::Path;
use std::process::Command;

use bellows_tests::{default_guest, tiny_kernel};
use serde_json::json;

const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows-under-test");

fn bellows(folder: &Path, words: &str) -> Command {
    let mut command = Command::new(BELLOWS);
    command.current_dir(folder).env("BELLOWS_RUNTIME_DIR", folder).args(["--host", "emulated"]).args(words.split(' '));
    command
}

#[track_caller]
fn refused(command: &mut Command, status: i32, says: &[&str]) {
    let done = command.output().unwrap();
    let error = String::from_utf8(done.stderr).unwrap();
    assert_eq!((done.status.code(), error.lines().count()), (Some(status), 1), "{command:?} said: {error}");
    assert!(says.iter().all(|part| error.contains(part)), "{command:?} does not say {says:?}: {error}");
}

#[test]
fn a_mistake_gets_one_line_with_its_cause_and_its_fix() {
    let (folder, [kernel, bzimage, initrd]) = (tempfile::tempdir().unwrap(), default_guest(BELLOWS.as_ref()));
    let write = |name: &str, content: &[u8]| fs::write(folder.path().join(name), content).unwrap();
    let source = json!({ "kernel_image_path": kernel });
    write("text", &[b'x'; 5000]);
    write("half", &fs::read(bzimage).unwrap()[..1 << 20]);
    write("initrd", &fs::read(initrd).unwrap());
    write("good.json", json!({ "boot-source": source }).to_string().as_bytes());
    write("drive.json", json!({ "boot-source": source, "drives": [{}] }).to_string().as_bytes());
    write("mmds.json", json!({ "boot-source": source, "mmds-config": {} }).to_string().as_bytes());
    write("typo.json", json!({ "boot-source": source, "machine-config": { "vcpus": 1 } }).to_string().as_bytes());
    write("comma.json", b"{\n\"boot-source\": {\"kernel_image_path\": \"k\",}}");
    write("wide.json", b"\xff\xfe{\0}\0");
    write("empty.json", b"{}");
    let cases: &[(&str, i32, &[&str])] = &[
        ("run --kernel absent", 152, &["\"absent\"", "No such file", "check the path"]),
        ("run --kernel .", 152, &["not a regular file"]),
        ("run --kernel text", 152, &["not a kernel image", "vmlinux or a bzImage"]),
        ("run --kernel initrd", 152, &["perhaps an initrd"]),
        ("run --kernel half", 152, &["cut short", "again"]),
        ("run --initrd absent", 152, &["initrd \"absent\""]),
        ("run --memory 16M", 152, &["has 16 MiB", "more memory"]),
        ("run --memory 512", 153, &["--memory", "a number and a unit"]),
        ("run --memory 1G --max-memory 512M", 152, &["less than --memory", "raise it"]),
        ("run --memory 100T", 152, &["choose 1 to"]),
        ("run --cpus 1025", 152, &["1025", "1 to 1024"]),
        ("run --cpus 4 --max-cpus 2", 152, &["room for 2 vCPUs cannot have 4", "--max-cpus"]),
        ("run --limit 1M", 152, &["cannot be 1 MiB", "choose 2 to"]),
        ("run --limit 64M --paging kernel", 152, &["needs managed paging"]),
        ("run --auto-size --max-memory 512M", 152, &["needs memory to plug", "--max-memory"]),
        ("stress --limit 1M", 153, &["at least 2 MiB"]),
        ("top", 1, &["no VM is running"]),
        ("run ls", 153, &["'ls'", "put `--` before"]),
        ("run --cpu 2", 153, &["'--cpu'", "'--cpus'"]),
        ("run --api-sock text", 1, &["a file of that name exists", "another path"]),
        ("--id early run", 153, &["--id cannot come before `run`"]),
        ("--no-api", 153, &["--config-file"]),
        ("--level loud", 153, &["'loud'", "debug"]),
        ("--api-sock absent/socket", 1, &["No such file", "another path"]),
        ("--config-file absent.json", 152, &["config file \"absent.json\""]),
        ("--config-file drive.json", 152, &["drives[0]", "missing field `drive_id`"]),
        ("--config-file mmds.json", 152, &["mmds-config", "missing field `network_interfaces`"]),
        ("--metadata absent", 152, &["metadata file \"absent\"", "No such file"]),
        ("--metadata text", 152, &["in \"text\"", "invalid JSON"]),
        ("--metadata comma.json", 152, &["trailing comma at line 2"]),
        ("--metadata wide.json", 152, &["not UTF-8"]),
        ("--metadata /dev/zero", 152, &["longer than a metadata file may be"]),
        ("--metadata good.json --mmds-size-limit 9", 152, &["may have 9", "raise --mmds-size-limit"]),
        ("--mmds-size-limit 1k", 153, &["--mmds-size-limit"]),
        ("--seccomp-filter text", 1, &["no file of seccompiler's"]),
        ("run --seccomp-filter text", 1, &["no file of seccompiler's"]),
        ("run --disk absent", 152, &["disk \"/", "/absent\"", "No such file"]),
        ("run --disk .", 152, &["nor a block device"]),
        ("run --disk text --disk text:ro", 1, &["/text\" is in use"]),
        ("run --own-init", 153, &["--disk"]),
        ("run --tap tap0", 1, &["tap \"tap0\" cannot be reached", "bellows emulate"]),
        ("run --vsock text", 152, &["for vsock", "a file of that name exists"]),
        ("guest --disk text", 1, &["\"text\""]),
        ("--config-file typo.json", 152, &["`vcpus`", "line 1", "did you mean `vcpu_count`?"]),
        ("--config-file comma.json", 152, &["trailing comma at line 2"]),
        ("--config-file wide.json", 152, &["not UTF-8"]),
        ("--config-file empty.json", 152, &["missing field `boot-source`"]),
        ("--config-file good.json --no-api --log-path absent/log", 1, &["cannot log", "--log-path"]),
        ("stress --cpus 1025", 153, &["--cpus", "1..=1024"]),
        ("stress --guest windows", 153, &["'windows'", "builtin"]),
        ("stress --seconds 0", 153, &["--seconds", "such as 10"]),
        ("stress --seconds nan", 153, &["--seconds", "such as 10"]),
        ("bench map-3t", 153, &["'map-3t'", "map-2t"]),
        ("bench --vcpus 1,0", 153, &["--vcpus", "1..=512"]),
        ("bench --repeat 0", 153, &["--repeat"]),
        ("run --index btree", 153, &["'btree'", "skiplist, radix"]),
        ("stress --index all", 153, &["'all'", "page-table-rw"]),
        ("bench --index radix,pagetable", 153, &["'pagetable'", "page-table"]),
        ("bench --variants no-luck", 153, &["'no-luck'", "no-arenas"]),
        ("bench local --guest builtin --vcpus 513", 153, &["--vcpus", "512"]),
        ("bench balloon --guest builtin", 153, &["cannot run balloon", "--guest native"]),
        ("bench --html absent/page", 1, &["cannot write \"absent/page\"", "No such file"]),
        ("bench --html text --peer text", 1, &["the peer \"text\" is no program"]),
        ("status", 1, &["no VM is running", "bellows run"]),
        ("resize 1G --api-sock absent", 1, &["no VM answers at \"absent\""]),
    ];
    for &(words, status, says) in cases {
        refused(&mut bellows(folder.path(), words), status, says);
    }
    assert_eq!(fs::read(folder.path().join("text")).unwrap(), [b'x'; 5000]);

    // A misspelt section is only warned of, but that may be why something else is refused.
    let file = json!({ "boot-source": source, "memory_hotplug": {}, "memory": { "auto_size": true } });
    write("section.json", file.to_string().as_bytes());
    let said = bellows(folder.path(), "--config-file section.json").output().unwrap().stderr;
    let said = String::from_utf8(said).unwrap();
    assert!(said.contains("needs memory to plug") && said.contains("did you mean `memory-hotplug`?"), "{said}");
}

/// Each row of the manual's table is passed by one, and the refusal has that row's figure.
#[test]
fn past_a_stated_limit_the_refusal_is_immediate() {
    let (folder, manual) = (tempfile::tempdir().unwrap(), include_str!("../docs/api.md"));
    fs::write(folder.path().join("kernel"), tiny_kernel(true)).unwrap();
    fs::write(folder.path().join("long"), vec![b' '; (1 << 20) + 1]).unwrap();
    let run = |flags: &str| format!("run --kernel kernel --initrd kernel {flags}");
    let cases = [
        ("vCPUs | 1,024", run("--cpus 1025"), 152, "1 to 1024"),
        ("vCPUs | 1,024", run("--max-cpus 1025"), 152, "1 to 1024"),
        ("Pager threads | 256", run("--pager-threads 257"), 152, "1 to 256"),
        ("pool | 4 TiB each", run("--memory 4194305M"), 152, "1 to 4194304"),
        ("pool | 4 TiB each", run("--memory 1M --max-memory 4194306M"), 152, "1 to 4194304"),
        ("virtio devices | 19 in all", run(&["--disk kernel:ro"; 18].join(" ")), 152, "have 20 virtio devices"),
        ("Hotplug devices | 8", run("--hotplug-devices 9"), 152, "1 to 8"),
        ("command line | 2,047 bytes", run(&format!("--boot-args {}", "x".repeat(2048))), 152, "2047"),
        ("Clones | 256", "fork --count 257".into(), 153, "1..=256"),
        ("Config file | 1 MiB", "--config-file long".into(), 152, "1048576 bytes"),
        ("socket's path | 107 bytes", format!("--api-sock {}", "s".repeat(108)), 1, "1 to 107"),
    ];
    for (row, words, status, says) in cases {
        assert!(manual.contains(row), "the manual has no row {row:?}");
        refused(&mut bellows(folder.path(), &words), status, &[says]);
    }
}

#[test]
fn under_firecrackers_name_the_version_is_that_of_its_api() {
    use std::os::unix::process::CommandExt;
    let second_word = |name| {
        let said = Command::new(BELLOWS).arg0(name).arg("--version").output().unwrap().stdout;
        String::from_utf8(said).unwrap().split_whitespace().nth(1).unwrap().to_owned()
    };
    assert_eq!(["/bin/firecracker", "bellows"].map(second_word), ["v1.17.0", env!("CARGO_PKG_VERSION")]);
}

#[test]
fn without_apt_it_says_what_to_pass() {
    // Any other host would ask Debian's mirror.
    assert!(
        fs::read_to_string("/etc/os-release").unwrap().lines().any(|line| line == "ID=debian"),
        "the tests need Debian"
    );
    let folder = tempfile::tempdir().unwrap();
    let without_apt = |words| {
        let mut command = bellows(folder.path(), words);
        command.env("PATH", folder.path()).env("BELLOWS_CACHE_DIR", folder.path());
        command
    };
    refused(&mut without_apt("run"), 1, &["no apt", "--kernel", "--initrd"]);
    let doctor = without_apt("doctor").output().unwrap();
    let report = String::from_utf8(doctor.stdout).unwrap();
    assert!(report.contains("missing default guest") && report.contains("No guest can run"), "{report}");
    assert_eq!(doctor.status.code(), Some(1));
}

/// `doctor` goes through the gate as a VM does, but starts no guest even if the gate were broken.
#[test]
fn the_gate_follows_the_processor() {
    let flags = fs::read_to_string("/proc/cpuinfo").unwrap();
    let hardware = flags.split_whitespace().any(|flag| ["vmx", "svm"].contains(&flag));
    let report = String::from_utf8(Command::new(BELLOWS).arg("doctor").output().unwrap().stdout).unwrap();
    assert_eq!(report.contains("neither vmx nor svm"), !hardware, "{report}");
    assert_eq!(report.contains("Guests will run on the emulated host"), !hardware, "{report}");
}

/// clippy keeps other code from KVM's constructors, and this keeps it from the path.
#[test]
fn only_the_gate_knows_how_to_open_kvm() {
    fn search(folder: &Path, found: &mut Vec<String>) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() {
                search(&path, found);
            } else if path.extension().is_some_and(|it| it == "rs")
                && ["Kvm::", "\"/dev/kvm"].iter().any(|way| fs::read_to_string(&path).unwrap().contains(way))
            {
                found.push(path.file_name().unwrap().to_string_lossy().into());
            }
        }
    }
    let mut found = Vec::new();
    for package in "agent arch client confine devices emulator guest-mm images lab pool vmm".split(' ') {
        search(&Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(package).join("src"), &mut found);
    }
    assert_eq!(found, ["gate.rs"]);
}

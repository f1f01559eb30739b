//! A host that runs short, and signals at any moment. Each must be named, and leave nothing behind.

use std::fs;
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bellows_tests::{Api, GREETING, Process, eventually, tiny_kernel};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::json;
use tempfile::TempDir;

use crate::lab::*;
use crate::saved::{Saved, assert_refused};

crate::tests![
    a_start_that_runs_short_names_the_remedy,
    a_vcpu_for_which_kvm_gets_no_thread_stops_with_the_remedy[Linux(6, 12)],
    an_abort_names_the_remedy_for_a_failed_allocation,
    a_guest_outlasts_shortages_and_its_oom_kill_is_explained,
    a_signal_at_any_moment_of_a_start_leaves_nothing[Userfaultfd],
    a_signal_at_any_moment_of_a_save_or_a_fork_loses_nothing,
    a_stale_socket_is_replaced_and_a_busy_one_is_not,
    a_host_without_huge_pages_says_so_and_runs_the_guest,
];

const RUN: &str = "run --kernel kernel --initrd kernel --memory 64M --cpus 2 --disk disk --api-sock api --vsock vsock";
const GIVEN: [&str; 2] = ["disk", "kernel"];

/// A folder with an awkward name and the tiny guest, and a cgroup that knows each process started for it.
struct Site {
    folder: TempDir,
    cgroup: Cgroup,
}

fn names(folder: &Path) -> Vec<String> {
    let mut names =
        Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

impl Site {
    fn new(name: &str, guest_ends: bool) -> Self {
        let folder = TempDir::with_prefix_in("a b,'\"ü$", shelved("")).unwrap();
        fs::write(folder.path().join("kernel"), tiny_kernel(guest_ends)).unwrap();
        fs::write(folder.path().join("disk"), noise(MIB)).unwrap();
        Self { folder, cgroup: Cgroup::new(name) }
    }

    fn bellows(&self, words: &str) -> Command {
        self.cgroup.holding(bellows(&self.folder, words))
    }

    fn start(&self, words: &str) -> Process {
        let mut vm = Process::spawn(self.bellows(words));
        vm.expect(GREETING);
        vm
    }

    /// Whether it succeeded, and all that it said.
    fn ask(&self, mut command: Command) -> (bool, String) {
        let done = command.stdin(Stdio::null()).output().unwrap();
        (done.status.success(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
    }

    #[track_caller]
    fn assert_tidy(&self, after: &str) {
        eventually(format!("no process is left after {after}"), || self.cgroup.is_empty());
        assert_eq!(names(self.folder.path()), GIVEN, "after {after}");
    }
}

/// Each limit rises from too little until the guest runs, so that one call after another is the one that fails.
fn a_start_that_runs_short_names_the_remedy() {
    let site = Site::new("shortages", true);
    let (pids, maps) = (site.cgroup.0.join("pids.max"), "/proc/sys/vm/max_map_count");
    let usual = fs::read_to_string(maps).unwrap();
    // The limit on mappings is the whole host's, so the shell puts it back before this process goes on.
    let with_maps = format!(r#"echo $0 >{maps}; "$@" 2>&1 >/dev/null; s=$?; echo {} >{maps}; exit $s"#, usual.trim());
    let shortages = [
        (r#"ulimit -n $0; exec "$@""#.into(), 4, 2, "ulimit -n"),
        (format!(r#"echo $0 >{}; exec "$@""#, pids.display()), 1, 1, "pids.max"),
        (r#"ulimit -v $0; exec "$@""#.into(), 100_000, 60_000, "ulimit -v"),
        (with_maps, 50, 9, "vm.max_map_count"),
    ];
    for (script, least, step, remedy) in shortages {
        let fails = |limit: &usize| {
            let mut command = Command::new("sh");
            command.current_dir(&site.folder).env("BELLOWS_RUNTIME_DIR", site.folder.path());
            command.args(["-c", &script, &limit.to_string()]).arg(shelved("bellows")).args(RUN.split(' '));
            let (ran, said) = site.ask(site.cgroup.holding(command));
            assert!(ran || said.contains(remedy) && !said.contains("panicked"), "with {remedy} at {limit}: {said}");
            site.assert_tidy(&said);
            fs::write(&pids, "max").unwrap();
            !ran
        };
        let failures = (least..).step_by(step * sized(2, 1)).take(60).take_while(fails).count();
        assert!((2..60).contains(&failures), "{remedy} made {failures} starts fail");
    }
}

/// KVM adds a thread to the process when a vCPU first runs.
fn a_vcpu_for_which_kvm_gets_no_thread_stops_with_the_remedy() {
    let site = Site::new("kvm-thread", false);
    let saved = Saved::at(&site.folder, "saved");
    let _first = site.start("run --kernel kernel --initrd kernel --memory 64M --api-sock api");
    Api::connect(&site.folder.path().join("api")).send("PUT /snapshot/create", saved.create(json!({ "pause": true })));

    let mut guest = Guest::unstarted(|command| site.cgroup.holding(command));
    guest.api.send("PUT /snapshot/load", saved.load(json!({ "resume_vm": false })));
    fs::write(site.cgroup.0.join("pids.max"), "1").unwrap();
    guest.set_state("Resumed");
    guest.console.expect_message("cannot start KVM's own thread");
    guest.console.expect_message("pids.max");
    assert_eq!(guest.console.wait().code(), Some(1));
}

fn an_abort_names_the_remedy_for_a_failed_allocation() {
    let site = Site::new("abort", false);
    let mut vm = site.start(RUN);
    vm.signal(Signal::ABORT);
    vm.expect_message("stopped by SIGABRT; if the host has denied it memory, free some memory, or raise `ulimit -v`");
    assert_eq!(vm.wait().signal(), Some(Signal::ABORT.as_raw()));
    site.assert_tidy("an abort");
}

fn a_guest_outlasts_shortages_and_its_oom_kill_is_explained() {
    let (cgroup, folder) = (Cgroup::new("crowded"), scratch());
    let mut guest = Guest::boot_with(&with_balloon(config(1, 160)), |command| cgroup.holding(command));
    guest.shell("pattern fill /tmp/data 16");
    let save = Saved::at(&folder, "saved").create(json!({ "pause": true }));
    let fork = json!({ "api_socks": [folder.path().join("clone")] });

    let (id, pid) = (guest.console.id(), Pid::from_raw(guest.console.id() as i32));
    let mut free = (0..).filter(|number| fs::read_link(format!("/proc/{id}/fd/{number}")).is_err());
    let allow = |most| prlimit(pid, Resource::Nofile, Rlimit { current: Some(most), maximum: Some(1024) }).unwrap();
    let [none_free, one_free, two_free] = [(); 3].map(|()| free.next().unwrap());
    // The broker starts both clones. The monitor has room to show it the request, and for the first one's channel.
    allow(two_free);
    let unheard = ["first", "second"]
        .map(|name| json!({ "api_sock": folder.path().join(name), "log_path": folder.path().join("log") }));
    assert_refused(&guest, "PUT /fork", json!({ "api_socks": unheard }), "cannot start a clone");
    eventually("only the monitor and its broker are left", || cgroup.processes() == 2);
    assert!(names(folder.path()).is_empty(), "a clone that nobody waits for has created a file");
    for most in [none_free, one_free, two_free] {
        allow(most);
        assert_refused(&guest, "PUT /snapshot/create", save.clone(), "ulimit -n");
        assert_refused(&guest, "PUT /fork", fork.clone(), "ulimit -n");
        eventually("nothing of them is left", || names(folder.path()).is_empty());
    }
    allow(1024);

    fs::write(cgroup.0.join("pids.max"), "1").unwrap();
    assert_refused(&guest, "PUT /fork", fork, "pids.max");
    guest.ask_balloon(16);
    guest.settle();
    guest.api.send("PUT /snapshot/create", save);
    assert_eq!(guest.api.get("/")["state"], "Running");
    guest.shell("pattern check /tmp/data 16");

    fs::write(cgroup.0.join("memory.max"), (cgroup.figure("memory.current") + 4 * MIB).to_string()).unwrap();
    guest.console.send("pattern fill /tmp/more 48\n");
    guest.console.expect_message("out of memory: give it more, or keep the guest within what there is by --limit");
    assert_eq!(guest.console.wait().signal(), Some(Signal::KILL.as_raw()));
    eventually("the broker ends", || cgroup.is_empty());
    assert!(!guest.path("api").exists());
}

/// Signals that are spread over the time that `work` takes, with how long to wait for each.
fn moments(count: u32, work: impl FnOnce()) -> Vec<(Duration, Signal)> {
    let start = Instant::now();
    work();
    let whole = start.elapsed();
    (1..=count).map(move |step| whole * step / count).zip([Signal::TERM, Signal::INT].into_iter().cycle()).collect()
}

/// Whether the signal has ended it. If not, it had succeeded by then.
#[track_caller]
fn interrupt(command: Command, (delay, signal): (Duration, Signal)) -> bool {
    let mut process = Process::spawn(command);
    std::thread::sleep(delay);
    process.signal(signal);
    let status = process.wait();
    assert!(status.success() || status.signal() == Some(signal.as_raw()), "{signal:?} after {delay:?} gave {status}");
    !status.success()
}

fn a_signal_at_any_moment_of_a_start_leaves_nothing() {
    let site = Site::new("starts", false);
    let words = format!("{RUN} --limit 32M --cold-path cold");
    let mut first = None;
    let moments = moments(16, || first = Some(site.start(&words)));
    first.inspect(|vm| vm.signal(Signal::TERM)).unwrap().wait();
    for moment in moments {
        assert!(interrupt(site.bellows(&words), moment));
        site.assert_tidy(&format!("{moment:?}"));
    }
}

fn a_signal_at_any_moment_of_a_save_or_a_fork_loses_nothing() {
    let site = Site::new("saves", false);
    let (mut vm, saved) = (site.start(RUN), site.folder.path().join("säved"));
    let api = Api::connect(&site.folder.path().join("api"));
    let succeed = |words| {
        let (done, said) = site.ask(site.bellows(words));
        assert!(done, "{words}: {said}");
    };
    // The monitor gives a fork up a moment after its client has gone.
    let is_busy = || api.call("PUT /fork", r#"{"api_socks": ["x"]}"#).1.to_string().contains("already");
    // A command that is killed after the commit leaves the earlier disk to the next one.
    let is_tidy =
        || Vec::from_iter(names(&saved).into_iter().filter(|it| !it.starts_with("disk0."))) == ["memory", "state"];
    let is_settled = || !is_busy() && api.get("/")["state"] == "Running" && is_tidy();
    for words in ["snapshot säved --id vm1", "fork --id vm1"] {
        let mut interrupted = 0;
        for moment in moments(8, || succeed(words)) {
            interrupted += u32::from(interrupt(site.bellows(words), moment));
            eventually("the guest runs, and no unfinished file is left", is_settled);
        }
        assert!(interrupted > 0, "no signal came in time for {words}");
    }
    for copy in names(site.folder.path()).iter().filter(|name| name.starts_with("disk.")) {
        assert!(crate::layered::content(&site.folder.path().join(copy)) == noise(MIB), "{copy} is half of a disk");
        assert!(site.folder.path().join(format!("{}.sock", &copy["disk.".len()..])).exists(), "{copy} has no clone");
    }

    succeed("snapshot säved --id vm1");
    assert_eq!(names(&saved).len(), 3);

    // The monitor itself gets the last one, while it replaces that snapshot.
    let mut saver = Process::spawn(site.bellows("snapshot säved --id vm1"));
    while saver.is_running() && !saved.join("memory.partial").metadata().is_ok_and(|draft| draft.len() > 0) {
        std::thread::sleep(Duration::from_millis(1));
    }
    vm.signal(Signal::TERM);
    assert_eq!(vm.wait().signal(), Some(Signal::TERM.as_raw()));
    saver.wait();
    assert!(is_tidy(), "{:?}", names(&saved));
    succeed("inspect säved");
    let _restored = Process::spawn(site.bellows("restore säved --api-sock api"));
    assert_eq!(Api::connect(&site.folder.path().join("api")).get("/")["state"], "Running");
    fs::write(site.cgroup.0.join("cgroup.kill"), "1").unwrap();
}

fn a_stale_socket_is_replaced_and_a_busy_one_is_not() {
    let site = Site::new("sockets", false);
    ["api", "vsock"].into_iter().for_each(|name| drop(UnixListener::bind(site.folder.path().join(name)).unwrap()));
    let vm = site.start(RUN);
    let others = ["--api-sock api", "run --kernel kernel --initrd kernel --vsock vsock"];
    for (done, said) in others.map(|words| site.ask(site.bellows(words))) {
        assert!(!done && said.contains("another process listens"), "{said}");
    }
    assert_eq!(Api::connect(&site.folder.path().join("api")).get("/")["state"], "Running");
    vm.signal(Signal::KILL);
    site.assert_tidy("a kill");
}

fn a_host_without_huge_pages_says_so_and_runs_the_guest() {
    const SWITCH: &str = "/sys/kernel/mm/transparent_hugepage/enabled";
    let site = Site::new("small-pages", true);
    let machine = json!({ "vcpu_count": 1, "mem_size_mib": 64, "huge_pages": "Transparent" });
    let config = json!({ "boot-source": { "kernel_image_path": "kernel" }, "machine-config": machine });
    fs::write(site.folder.path().join("config"), config.to_string()).unwrap();
    fs::write(SWITCH, "never").unwrap();
    let (ran, said) = site.ask(site.bellows("--no-api --log-path /dev/stderr --config-file config"));
    fs::write(SWITCH, "madvise").unwrap();
    assert!(ran && said.contains(GREETING) && said.contains("gives no transparent ones"), "{said}");
}

//! The emulated hosts that the tests share. This program runs on each, is told one test's name after another, and
//! answers with that test's output and a verdict.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use libtest_mimic::{Completion, Failed};
use parking_lot::Mutex;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, TargetArch, apply_filter};

use crate::{Test, conditions, numa, shelf};

/// The argument that makes this program the host's side.
pub const SERVE: &str = "--serve-tests";
const PASSED: &str = "<passed>";
const FAILED: &str = "<failed>";
const IGNORED: &str = "<ignored>";

struct Host {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Host {
    fn start(flags: &[&str]) -> Self {
        let mut command = Command::new(crate::BELLOWS);
        command.arg("emulate").args(flags).args(conditions::suite().map(|suite| format!("--suite={suite}")));
        command.args(["--", "env"]).args(shelf::search_paths()).arg(std::env::current_exe().unwrap()).arg(SERVE);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { answers: BufReader::new(process.stdout.take().unwrap()), process }
    }

    /// The test's output, and what became of it.
    fn run(&mut self, name: &str) -> (String, Option<Completion>) {
        // A host that has gone shows below.
        let _ = writeln!(self.process.stdin.as_ref().unwrap(), "{name}");
        let mut output = String::new();
        for line in (&mut self.answers).split(b'\n').map_while(Result::ok) {
            match &*String::from_utf8_lossy(&line) {
                PASSED => return (output, Some(Completion::Completed)),
                FAILED => return (output, None),
                line => match line.strip_prefix(IGNORED) {
                    Some(reason) => return (output, Some(Completion::ignored_with(reason))),
                    None => output.extend([line, "\n"]),
                },
            }
        }
        (output + "the emulated host has ended", None)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        let _ = self.process.wait();
    }
}

static IDLE: Mutex<Vec<Host>> = Mutex::new(Vec::new());

/// Runs a test on a host that has nothing else to do. One on which a test has failed gets no other.
pub fn run(name: &str, shows_output: bool) -> Result<Completion, Failed> {
    let own_flags = name.starts_with("numa::").then_some(numa::HOST);
    let mut host = own_flags.map(Host::start).or_else(|| IDLE.lock().pop()).unwrap_or_else(|| Host::start(&[]));
    let (output, completion) = host.run(name);
    let completion = completion.ok_or(&output)?;
    if shows_output {
        print!("{}", output.replace("\n\n", "\n").trim_start());
    }
    IDLE.lock().extend(own_flags.is_none().then_some(host));
    Ok(completion)
}

pub fn end() {
    IDLE.lock().clear();
}

fn refuse_userfaultfd() {
    fs::remove_file("/dev/userfaultfd").unwrap();
    let (calls, refusal) =
        (BTreeMap::from([(libc::SYS_userfaultfd, vec![])]), SeccompAction::Errno(libc::EPERM as u32));
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, refusal, TargetArch::x86_64).unwrap();
    apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

/// The host's side.
pub fn serve(tests: &[Test]) {
    assert!(std::env::var_os("BELLOWS_EMULATED").is_some(), "these tests change their host: leave out {SERVE}");
    // No test's child may read the names, and one stream keeps the output in order.
    let names = BufReader::new(File::from(rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 3).unwrap()));
    rustix::stdio::dup2_stdin(File::open("/dev/null").unwrap()).unwrap();
    rustix::stdio::dup2_stderr(std::io::stdout()).unwrap();
    shelf::fill();
    if !conditions::has_userfaultfd() {
        refuse_userfaultfd();
    }
    for name in names.lines().map(Result::unwrap) {
        let test = tests.iter().find(|test| test.name() == name).unwrap();
        if let Some(reason) = test.needs.iter().find_map(|need| need.unmet()) {
            println!("\n{IGNORED}{reason}");
            continue;
        }
        let start = Instant::now();
        let verdict = if std::panic::catch_unwind(test.body).is_ok() { PASSED } else { FAILED };
        println!("\n{name} took {} s\n{verdict}", start.elapsed().as_secs());
    }
}

//! A child process that is typed at and listened to, through pipes or a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::eventually;

/// Killed when dropped. If the test has failed, what the process said is shown.
pub struct Process {
    child: Child,
    input: File,
    /// Both output streams, without carriage returns.
    heard: Arc<Mutex<Vec<u8>>>,
    consumed: usize,
    listener: JoinHandle<()>,
}

impl Process {
    /// Starts `command` on pipes.
    pub fn spawn(mut command: Command) -> Self {
        let (output, theirs) = std::io::pipe().unwrap();
        let mut child =
            command.stdin(Stdio::piped()).stdout(theirs.try_clone().unwrap()).stderr(theirs).spawn().unwrap();
        let input = OwnedFd::from(child.stdin.take().unwrap());
        Self::new(child, input.into(), output)
    }

    fn new(child: Child, input: File, mut output: impl Read + Send + 'static) -> Self {
        let heard = Arc::<Mutex<Vec<u8>>>::default();
        let (sink, mut chunk) = (heard.clone(), [0; 4096]);
        let listener = std::thread::spawn(move || {
            while let Ok(count @ 1..) = output.read(&mut chunk) {
                sink.lock().extend(chunk[..count].iter().filter(|&&byte| byte != b'\r'));
            }
        });
        Self { child, input, heard, consumed: 0, listener }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Types.
    pub fn send(&mut self, text: &str) {
        self.input.write_all(text.as_bytes()).unwrap();
    }

    /// Waits for `text`, and returns what came between the last such text and this one.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        let mut found = None;
        eventually(&format!("the output has {text:?}"), || {
            let ended = self.listener.is_finished();
            found = self.heard.lock()[self.consumed..].windows(text.len()).position(|there| there == text.as_bytes());
            assert!(found.is_some() || !ended, "the output ended without {text:?}");
            found.is_some()
        });
        let (start, length) = (self.consumed, found.unwrap());
        self.consumed += length + text.len();
        String::from_utf8_lossy(&self.heard.lock()[start..start + length]).into()
    }

    /// Waits for a guest's shell, and makes it print nothing but its commands' output.
    #[track_caller]
    pub fn quieten_shell(&mut self) {
        self.expect("# ");
        self.send("stty -echo; PS1=; echo qu''iet\n");
        self.expect("quiet\n");
    }

    /// Runs a line in that shell, and returns its status and output.
    #[track_caller]
    pub fn try_shell(&mut self, line: &str) -> (u8, String) {
        self.send(&format!("{line}; echo \"<status>$?\"\n"));
        let output = self.expect("<status>");
        (self.expect("\n").parse().unwrap(), output.trim().into())
    }

    /// The same, for a line that must succeed.
    #[track_caller]
    pub fn shell(&mut self, line: &str) -> String {
        let (status, output) = self.try_shell(line);
        assert_eq!(status, 0, "`{line}` said: {output}");
        output
    }

    /// Whether it has not ended.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", || !self.is_running());
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            let heard = self.heard.lock();
            eprintln!(
                "--- its last output:\n{}\n---",
                String::from_utf8_lossy(&heard[heard.len().saturating_sub(8000)..])
            );
        }
    }
}

/// A pseudo-terminal of 33 rows and 111 columns.
pub struct Terminal {
    ours: File,
    initial: String,
}

impl Terminal {
    /// Starts `command` in a session of its own on a new terminal.
    pub fn spawn(command: &Command) -> (Self, Process) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = File::from(openpt(flags).unwrap());
        unlockpt(&ours).unwrap();
        tcsetwinsize(&ours, Winsize { ws_row: 33, ws_col: 111, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let (theirs, initial) = (ioctl_tiocgptpeer(&ours, flags).unwrap(), Self::settings(&ours));
        let mut leader = Command::new("setsid");
        leader.arg("--ctty").arg(command.get_program()).args(command.get_args());
        command.get_current_dir().map(|folder| leader.current_dir(folder));
        leader.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let child =
            leader.stdin(theirs.try_clone().unwrap()).stdout(theirs.try_clone().unwrap()).stderr(theirs).spawn();
        let process = Process::new(child.unwrap(), ours.try_clone().unwrap(), ours.try_clone().unwrap());
        (Self { ours, initial }, process)
    }

    fn settings(terminal: &File) -> String {
        format!("{:?}", tcgetattr(terminal).unwrap())
    }

    /// Whether its settings are those that it started with.
    pub fn is_as_found(&self) -> bool {
        Self::settings(&self.ours) == self.initial
    }
}

//! A child process that is typed at and listened to, through pipes or a terminal.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

use crate::eventually;
use crate::transcript::Transcript;

/// Killed when dropped. If the test has failed, what the process said is shown.
pub struct Process {
    child: Child,
    input: File,
    output: Transcript,
    /// Kept apart, since a monitor may log at any moment, even in the middle of a guest's word.
    messages: Transcript,
}

impl Process {
    /// Starts `command` on pipes.
    pub fn spawn(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let input = OwnedFd::from(child.stdin.take().unwrap()).into();
        let output = Transcript::new("standard output", child.stdout.take().unwrap());
        let messages = Transcript::new("standard error", child.stderr.take().unwrap());
        Self { child, input, output, messages }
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

    /// Waits for `text` on its standard output or terminal, and returns what came since the last such text.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        self.output.expect(text)
    }

    /// Waits for the end of that output, and returns what came since the last expected text.
    #[track_caller]
    pub fn rest(&mut self) -> String {
        self.output.rest()
    }

    /// Waits for `text` on its standard error.
    #[track_caller]
    pub fn expect_message(&mut self, text: &str) {
        self.messages.expect(text);
    }

    /// Keeps the messages so far from meeting any later expectation.
    pub fn skip_messages(&mut self) {
        self.messages.skip();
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
        let process = Process {
            child: child.unwrap(),
            input: ours.try_clone().unwrap(),
            output: Transcript::new("terminal", ours.try_clone().unwrap()),
            messages: Transcript::new("standard error, which is its terminal,", io::empty()),
        };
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

#[test]
fn a_message_in_the_middle_of_a_status_does_not_garble_it() {
    let mut shell = Process::spawn(Command::new("sh"));
    shell.send("echo() { printf '<status>'; printf 'dropped a frame\\n' >&2; printf '3\\n'; }\n");
    assert_eq!(shell.try_shell("printf said"), (3, "said".into()));
    shell.expect_message("dropped a frame");
}

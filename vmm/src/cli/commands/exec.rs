//! `bellows exec`: a further command in a running guest.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Result;
use bellows_agent::frame::{self, Kind, LONGEST};
use bellows_client::Client;
use bellows_confine::process::terminal::{self, Input};
use bellows_confine::process::{self, one_line, output_failed};
use parking_lot::Mutex;

use super::arguments::Selector;
use super::seconds;
use crate::agent::{Command, Event, Session, Settings, check_variable};
use crate::api::AGENT_PROTOCOL;
use crate::cli::vm_process::NO_STATUS;

/// So many signals go to the command. The next ends this process, since the guest may be beyond them.
const MOST_SIGNALS: u32 = 3;

// What `run`, `exec` and `fork` say of a command's surroundings. A doc comment would become each one's description.
#[derive(clap::Args)]
#[group(id = "surroundings")]
pub(super) struct Surroundings {
    /// Set an environment variable, or without a value pass this one on; may be repeated
    #[arg(long = "env", short = 'e', value_name = "NAME[=VALUE]")]
    environment: Vec<OsString>,
    /// The guest's folder in which the command runs
    #[arg(long, short = 'w', value_name = "PATH")]
    workdir: Option<OsString>,
    /// Who it runs as, by name or number
    #[arg(long, short = 'u', value_name = "USER[:GROUP]")]
    user: Option<String>,
}

impl Surroundings {
    pub(super) fn is_empty(&self) -> bool {
        self.environment.is_empty() && self.workdir.is_none() && self.user.is_none()
    }

    /// They override what `command` has.
    pub(super) fn apply(&self, mut command: Command) -> Result<Command> {
        for given in &self.environment {
            let name =
                std::ffi::OsStr::from_bytes(given.as_bytes().split(|&byte| byte == b'=').next().unwrap_or_default());
            check_variable(name)?;
            let passed_on = || std::env::var_os(name).map(|value| OsString::from_iter([name, "=".as_ref(), &value]));
            command.environment.extend(if name == given { passed_on() } else { Some(given.clone()) });
        }
        Ok(Command {
            folder: self.workdir.clone().or(command.folder),
            user: self.user.clone().or(command.user),
            ..command
        })
    }
}

#[derive(clap::Args)]
#[group(id = "exec")]
pub(in crate::cli) struct Flags {
    #[command(flatten)]
    vm: Selector,
    #[command(flatten)]
    surroundings: Surroundings,
    /// Give it a terminal
    #[arg(long, short = 't')]
    tty: bool,
    /// Docker's flag for passing input on, which is always done
    #[arg(long, short = 'i', hide = true)]
    interactive: bool,
    /// Kill it after so long, and exit with 124
    #[arg(long, value_name = "SECONDS", value_parser = seconds::parse)]
    timeout: Option<Duration>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Waits for the guest's agent, and makes a request of it.
pub(super) fn ask(api: &Client, kind: Kind, settings: &Settings) -> Result<Session> {
    Ok(Session::begin(api.upgrade("/agent", AGENT_PROTOCOL)?, kind, settings))
}

/// Writes a piece of the guest's standard output or error to this process's own.
pub(super) fn pass_on(stream: usize, bytes: &[u8]) {
    let to: &mut dyn Write = if stream == 0 { &mut io::stdout() } else { &mut io::stderr() };
    to.write_all(bytes).and_then(|()| to.flush()).unwrap_or_else(output_failed);
}

/// Sends input, signals and the window's size on other threads. Returns what lets one more piece of input go.
fn forward(session: &Session, is_on_terminal: bool) -> io::Result<mpsc::Sender<()>> {
    let (socket, (allow, allowed)) = (Arc::new(Mutex::new(session.socket.try_clone()?)), mpsc::channel());
    let send = move |kind, payload: &[u8]| _ = frame::send(&*socket.lock(), kind, payload);
    let (signal, mut count) = (send.clone(), 0);
    process::intercept_signals(move |number| match number {
        libc::SIGWINCH => {
            let size = terminal::window_size();
            signal(Kind::Window, [size.rows, size.columns].map(u16::to_le_bytes).as_flattened());
            true
        }
        _ => {
            count += u32::from(![libc::SIGUSR1, libc::SIGUSR2].contains(&number));
            (count <= MOST_SIGNALS).then(|| signal(Kind::Signal, &[number as u8])).is_some()
        }
    });
    std::thread::Builder::new().name("input".into()).spawn(move || {
        let (mut input, mut buffer, mut count) = (Input::new(is_on_terminal), vec![0; LONGEST], 1);
        while count > 0 && allowed.recv().is_ok() {
            count = input.read(&mut buffer).unwrap_or(0);
            send(Kind::Stdin, &buffer[..count]);
        }
    })?;
    Ok(allow)
}

fn run(Flags { vm, surroundings, tty, timeout, command: words, .. }: Flags) -> Result<u8> {
    let command = Command { words, terminal: tty.then(terminal::window_size), timeout, ..Command::default() };
    let mut session = ask(&vm.find()?, Kind::Exec, &surroundings.apply(command)?.settings()?)?;
    let allow_input = forward(&session, tty)?;
    loop {
        match session.next(|| true)? {
            Event::Output(stream, bytes) => pass_on(stream, bytes),
            Event::WantsInput => _ = allow_input.send(()),
            Event::End(end) => {
                let late = timeout.filter(|_| end.has_timed_out);
                late.inspect(|time| process::notice(format_args!("the command was killed after its {time:?}")));
                return Ok(end.status);
            }
        }
    }
}

/// A failure of its own has a status that commands seldom use.
pub(super) fn exec(flags: Flags) -> u8 {
    run(flags).unwrap_or_else(|error| {
        terminal::restore();
        process::notice(one_line(&*error));
        NO_STATUS
    })
}

//! The commands that print a document: completions, the man page and the OpenAPI description.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::Signal;

const BELLOWS: &str = env!("CARGO_BIN_EXE_bellows-under-test");
const SHELLS: [&str; 5] = ["bash", "elvish", "fish", "powershell", "zsh"];
const HIDDEN: [&str; 5] = ["furnish", "open-input", "emulated-relay", "metadata-footprint", "start-time-us"];

#[track_caller]
fn output(command: &mut Command) -> String {
    let done = command.output().unwrap();
    assert!(done.status.success() && done.stderr.is_empty(), "{command:?}: {done:?}");
    String::from_utf8(done.stdout).unwrap()
}

#[track_caller]
fn bellows(words: &str) -> String {
    output(Command::new(BELLOWS).args(words.split(' ')))
}

/// Those that the help lists.
fn commands() -> Vec<String> {
    let help = bellows("-h");
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = Vec::from_iter(lines.map_while(|line| line.split_whitespace().next().map(String::from)));
    assert!(commands.len() > 15, "{help}");
    commands
}

/// The long flags that a help text lists.
fn flags(help: &str) -> Vec<&str> {
    help.lines().filter_map(|line| line.get(6..)?.strip_prefix("--")?.split(' ').next()).collect()
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = bellows("completions bash");
    let complete = |line: &str| {
        let ask = r#"COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _bellows bellows "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("script"), format!("{script}\n{ask}")).unwrap();
        let words = output(Command::new("bash").arg(folder.path().join("script")).args(line.split(' ')));
        Vec::from_iter(words.split_whitespace().map(String::from))
    };
    let mut offered = complete("bellows ");
    offered.retain(|word| !word.starts_with('-'));
    assert_eq!(offered, commands());
    assert_eq!(complete("bellows --api"), ["--api-sock"]);
    assert_eq!(complete("bellows run --max-m"), ["--max-memory"]);
    assert_eq!(complete("bellows stress --guest "), ["builtin", "linux", "native"]);
    assert_eq!(complete("bellows demo --host e"), ["emulated"]);
    assert_eq!(complete("bellows resize --auto-size "), ["on", "off"]);
    assert_eq!(complete("bellows bench fork-p"), ["fork-pause"]);
}

#[test]
fn each_commands_help_starts_as_the_list_describes_it() {
    let list = bellows("-h");
    for command in commands().into_iter().filter(|command| command != "help") {
        let listed = list.lines().find_map(|line| line.strip_prefix(&format!("  {command} "))).unwrap();
        assert_eq!(bellows(&format!("{command} -h")).lines().next(), Some(listed.trim()));
    }
}

#[test]
fn every_shell_is_offered_the_commands_and_nothing_hidden() {
    let commands = commands();
    for shell in SHELLS {
        let script = bellows(&format!("completions {shell}"));
        assert_eq!(commands.iter().find(|name| !script.contains(*name)), None, "{shell}");
        assert_eq!(HIDDEN.iter().find(|name| script.contains(*name)), None, "{shell}");
    }
}

#[test]
fn the_man_page_has_each_command_with_its_flags_and_nothing_hidden() {
    let page = bellows("man").replace(r"\-", "-");
    assert_eq!(page.lines().filter(|line| line.starts_with(".TH BELLOWS 1 ")).count(), 1);
    assert_eq!(HIDDEN.iter().find(|name| page.contains(*name)), None);
    let mut parts = page.split("\n.SS ");
    let has_flags = |part: &str, help: &str| {
        let help = bellows(help);
        let flags = flags(&help);
        assert!(flags.contains(&"host"), "{help}");
        let lacks =
            |flag: &&str| !["host", "help", "version"].contains(flag) && !part.contains(&format!("\\fB--{flag}\\fR"));
        assert_eq!(flags.into_iter().find(lacks), None, "{part}");
    };
    has_flags(parts.next().unwrap(), "-h");
    for command in commands().into_iter().filter(|command| command != "help") {
        let part = parts.next().unwrap();
        assert_eq!(part.split([' ', '"']).nth(2), Some(&*command), "{part}");
        has_flags(part, &format!("{command} -h"));
    }
    assert_eq!(parts.next(), None);
}

#[test]
fn the_openapi_description_is_printed_as_json() {
    let document: serde_json::Value = serde_json::from_str(&bellows("openapi")).unwrap();
    assert_eq!(document["openapi"], "3.1.0");
    assert!(document["paths"]["/machine-config"]["put"].is_object());
}

#[test]
fn a_reader_that_has_gone_ends_each_quietly() {
    for words in SHELLS.map(|shell| format!("completions {shell}")).into_iter().chain(["man".into(), "openapi".into()])
    {
        // A socket, since a child of another test may still hold a pipe's other end.
        let (closed, _other_end) = std::os::unix::net::UnixStream::pair().unwrap();
        closed.shutdown(std::net::Shutdown::Write).unwrap();
        let done = Command::new(BELLOWS).args(words.split(' ')).stdout(std::os::fd::OwnedFd::from(closed)).output();
        let done = done.unwrap();
        assert_eq!((done.status.signal(), &*done.stderr), (Some(Signal::PIPE.as_raw()), &b""[..]), "{words}");
    }
}

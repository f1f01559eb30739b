//! Errors as a person reads them.

pub(super) const FOR_MEMORY: &str = "free some memory, or raise `ulimit -v` or vm.max_map_count";

/// What helps when the host runs short, by the error's number.
const REMEDIES: [(i32, &str); 4] = [
    (libc::EMFILE, "raise the limit on descriptors (`ulimit -n`)"),
    (libc::ENFILE, "raise the host's fs.file-max"),
    (libc::ENOMEM, FOR_MEMORY),
    (libc::EAGAIN, "for more threads, raise `ulimit -u`, `ulimit -v`, pids.max or vm.max_map_count"),
];

/// An error and its causes, on one line. A shortage of the host's gets its remedy.
pub fn one_line(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let mut line = String::new();
    for letter in causes.map(ToString::to_string).collect::<Vec<_>>().join(": ").chars() {
        match letter {
            '\n' => line.push(' '),
            // A name from a file or a request must not reach a terminal as commands.
            _ if letter.is_control() => line.extend(letter.escape_debug()),
            _ => line.push(letter),
        }
    }
    // By its words, since a cause may have come as text from the broker, a clone or another process's API.
    for (number, remedy) in REMEDIES {
        let cause = format!("(os error {number})");
        if let Some(at) =
            line.rfind("(os error ").filter(|&at| line[at..].starts_with(&cause) && !line.contains(remedy))
        {
            // Advice that follows the cause was meant for other ones.
            let end = line[at..].find("; ").map_or(line.len(), |advice| at + advice);
            line.replace_range(end.., &format!("; {remedy}"));
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn a_shortage_gets_its_own_remedy_once() {
        let said = |number| {
            let cause = io::Error::from_raw_os_error(number);
            one_line(&io::Error::other(format!("cannot read the kernel: {cause}; check the path and its permissions")))
        };
        assert!(said(libc::ENOENT).ends_with("check the path and its permissions"));
        let short = said(libc::EMFILE);
        assert!(short.ends_with("(os error 24); raise the limit on descriptors (`ulimit -n`)"), "{short}");
        assert_eq!(one_line(&io::Error::other(short.clone())), short);
        let quoted = "cannot read \"a (os error 12); b\": it is missing (os error 2)";
        assert_eq!(one_line(&io::Error::other(quoted)), quoted);
        assert_eq!(one_line(&io::Error::other("a\nb\x1b[2J")), "a b\\u{1b}[2J");
    }
}

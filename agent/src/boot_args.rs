//! What the kernel's command line says about the root file system.

#[derive(Default)]
pub struct BootArgs<'a> {
    pub root: Option<&'a str>,
    /// `bellows.root=auto`: the first disk is the root if it holds a system.
    pub automatic: bool,
    pub read_only: Option<bool>,
    /// Kinds of file system, with commas between them.
    pub kinds: Option<&'a str>,
    pub options: &'a str,
    pub init: Option<&'a str>,
}

impl<'a> BootArgs<'a> {
    /// As in Linux, quotes protect spaces, the last setting wins, and what follows `--` is for init.
    pub fn parse(line: &'a [u8]) -> Self {
        let (mut found, mut quoted) = (Self::default(), false);
        let words = line.split(|&byte| {
            quoted ^= byte == b'"';
            !quoted && byte.is_ascii_whitespace()
        });
        for word in words.filter_map(|word| str::from_utf8(word).ok()).take_while(|&word| word != "--") {
            let word = word.trim_matches('"');
            let Some((name, value)) = word.split_once('=') else {
                if matches!(word, "ro" | "rw") {
                    found.read_only = Some(word == "ro");
                }
                continue;
            };
            let value = Some(value.trim_matches('"')).filter(|value| !value.is_empty());
            match name {
                // A RAM disk is the initrd itself.
                "root" => found.root = value.filter(|device| !device.starts_with("/dev/ram")),
                "bellows.root" => found.automatic = value == Some("auto"),
                "rootfstype" => found.kinds = value,
                "rootflags" => found.options = value.unwrap_or_default(),
                "init" => found.init = value,
                _ => {}
            }
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_as_linux_reads_it() {
        let args = BootArgs::parse(b"root=/dev/vda ro init=\"/my init\" root=/dev/vdb rw -- root=/dev/vdc ro\n");
        assert_eq!((args.root, args.read_only, args.init), (Some("/dev/vdb"), Some(false), Some("/my init")));
        let args = BootArgs::parse(b"root=/dev/ram0 bellows.root=auto rootflags=");
        assert_eq!((args.root, args.automatic, args.options), (None, true, ""));
    }
}

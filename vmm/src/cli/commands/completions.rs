//! `bellows completions`.

use clap_complete::Shell;

use crate::cli::arguments::Arguments;

pub(super) fn script(shell: Shell) -> String {
    // The generators panic if a write fails, which one to memory does not.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::offered(), "bellows", &mut script);
    String::from_utf8_lossy(&script).into()
}

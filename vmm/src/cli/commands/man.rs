//! `bellows man`: one page, with a subsection for each command.

use std::io::{self, Write};

use bellows_confine::folders::{CACHE_VARIABLE, RUNTIME_VARIABLE};
use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::{BAD_ARGUMENTS, BAD_CONFIG, FAILED};
use crate::cli::arguments::Arguments;

type Section = fn(&Man, &mut dyn Write) -> io::Result<()>;

pub(super) fn page() -> io::Result<String> {
    // The help puts `--host` under a heading that would be a second OPTIONS here.
    let bellows = Arguments::offered().mut_arg("host", |host| host.help_heading(None));
    let man = Man::new(bellows.clone()).title("BELLOWS").date("\"\"").manual("Bellows Manual");
    let mut page = Roff::new().render();
    page += &render(&man, Man::render_title)?;
    page += &render(&man, Man::render_name_section)?;
    page += &Roff::new()
        .control("SH", ["SYNOPSIS"])
        .text([bold("bellows"), roman(" COMMAND [OPTIONS]")])
        .control("br", [])
        .text([bold("bellows"), roman(" [FIRECRACKER'S FLAGS]")])
        .to_roff();
    page += &render(&man, Man::render_description_section)?;
    page += &render(&man, Man::render_options_section)?;
    page += ".SH COMMANDS\n";
    for command in bellows.get_subcommands() {
        page += &subsection(command)?;
    }
    let statuses = [
        (FAILED, "A failure of the host, or a failed check."),
        (125, "The guest ended before its command did, or the emulated host went down."),
        (BAD_CONFIG, "A wrong configuration."),
        (BAD_ARGUMENTS, "Wrong arguments."),
    ];
    page += &list("EXIT STATUS", "0 on success. run and emulate end with the status of their command.", statuses);
    let variables = [
        (CACHE_VARIABLE, "Downloads. By default $XDG_CACHE_HOME/bellows, or ~/.cache/bellows."),
        (RUNTIME_VARIABLE, "The sockets of running guests. By default $XDG_RUNTIME_DIR/bellows, or /tmp/bellows-UID."),
    ];
    page += &list("ENVIRONMENT", "Each of these names a folder.", variables);
    Ok(page)
}

/// A section without the preamble, which a page needs once.
fn render(man: &Man, section: Section) -> io::Result<String> {
    let mut text = Vec::new();
    section(man, &mut text)?;
    Ok(String::from_utf8_lossy(&text).replacen(&Roff::new().render(), "", 1))
}

fn subsection(command: &Command) -> io::Result<String> {
    let name = format!("bellows {}", command.get_name());
    let mut command = command.clone().bin_name(&name).disable_help_flag(true);
    let usage = command.render_usage().to_string();
    let heading = usage.trim_start_matches("Usage: ").replace('-', r"\-");
    let man = Man::new(command.clone());
    let mut text = Roff::new().control("SS", [&*heading]).to_roff();
    for section in [Man::render_description_section as Section, Man::render_options_section] {
        let section = render(&man, section)?;
        text.extend(section.split_inclusive('\n').filter(|line| !line.starts_with(".SH ")));
    }
    if let Some(table) = command.get_after_long_help() {
        let mut roff = Roff::new();
        roff.control("PP", []).control("nf", []).text([roman(table.to_string())]).control("fi", []);
        text += &roff.to_roff();
    }
    Ok(text)
}

fn list<const N: usize>(heading: &str, lead: &str, entries: [(impl ToString, &str); N]) -> String {
    let mut roff = Roff::new();
    roff.control("SH", [heading]).text([roman(lead)]);
    for (term, meaning) in entries {
        roff.control("TP", []).text([bold(term.to_string())]).text([roman(meaning)]);
    }
    roff.to_roff()
}

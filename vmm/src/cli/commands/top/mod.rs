//! `bellows top`.
//!
//! Threads: one asks the VMs, so that the keys work while one of those is slow to answer.

mod history;
mod map;
mod view;

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_client::{Client, Silent};
use bellows_confine::process::{self, terminal};
use parking_lot::Mutex;
use ratatui::DefaultTerminal;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use ratatui::layout::Rect;
use ratatui::widgets::Widget;

use super::arguments::Selector;
use super::survey::{self, survey};
use super::{print, seconds};
use history::{History, Sample};
use view::View;

/// How soon a new sample or a signal is noticed.
const GLANCE: Duration = Duration::from_millis(50);
/// How long a VM that was silent has for its greeting.
const SECOND_CHANCE: Duration = Duration::from_millis(500);
/// Of more VMs than this, only the chosen one is asked for its map.
const FEW: usize = 8;
/// The size of a view that goes to no terminal, without the list of VMs.
const PLAIN: (u16, u16) = (120, 28);

/// Set by a signal that would end the process. Relaxed: it stands alone.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[group(id = "top")]
pub(in crate::cli) struct Flags {
    /// The time between samples
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds::parse)]
    interval: Duration,
    /// Print one view of each guest as plain text, as it does without a terminal
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    vm: Selector,
}

/// Takes samples, and remembers who was silent, so as not to wait for those again.
struct Sampler {
    selector: Selector,
    silent: HashSet<String>,
    /// The VM whose map is shown. Without one, that is the first.
    chosen: Arc<Mutex<Option<String>>>,
}

fn is_silent(sample: &Result<Sample>) -> bool {
    sample.as_ref().is_err_and(|error| error.is::<Silent>())
}

impl Sampler {
    fn sample(&mut self) -> Result<Vec<(String, Result<Sample>)>> {
        let (vms, mut samples) = (self.selector.all()?, Vec::new());
        let chosen =
            self.chosen.lock().clone().filter(|it| vms.iter().any(|vm| vm.0 == *it)).unwrap_or(vms[0].0.clone());
        let ask = |(name, api): &(String, Client)| {
            let timeout = if self.silent.contains(name) { SECOND_CHANCE } else { survey::TIMEOUT };
            Sample::take(api, timeout, vms.len() <= FEW || *name == chosen)
        };
        survey(&vms, ask, |(name, _), sample| samples.push((name.clone(), sample)));
        samples.sort_by_cached_key(|(name, _)| (name.len(), name.clone()));
        self.silent = samples.iter().filter(|(_, sample)| is_silent(sample)).map(|(name, _)| name.clone()).collect();
        Ok(samples)
    }
}

pub(super) fn top(flags: Flags) -> Result<u8> {
    let mut sampler = Sampler { selector: flags.vm, silent: HashSet::new(), chosen: Arc::default() };
    let choice = sampler.chosen.clone();
    let (mut history, mut first) = (History::default(), sampler.sample()?);
    if matches!(&first[..], [(_, only)] if only.is_err() && !is_silent(only)) {
        return first.remove(0).1.map(|_| 0);
    }
    history.add(first);
    if flags.once || !terminal::is_interactive() {
        std::thread::sleep(flags.interval);
        history.add(sampler.sample()?);
        let (count, view) = (history.vms.len(), |chosen| View { history: &history, chosen, is_live: false });
        if count <= FEW {
            (0..count).for_each(|chosen| print_plain(view(chosen), PLAIN.1));
        } else {
            print_plain(view::list(&history.vms), u16::try_from(count + 1).unwrap_or(u16::MAX));
        }
        (count > 1).then(|| print(history.totals()));
        return Ok(0);
    }
    let (sampled, samples) = mpsc::sync_channel(1);
    let ask = move || {
        loop {
            std::thread::sleep(flags.interval);
            // When the last VM has ended, another may yet start.
            let Ok(()) = sampled.send(sampler.sample().unwrap_or_default()) else { return };
        }
    };
    std::thread::Builder::new().spawn(ask).context("cannot start a thread")?;
    process::intercept_signals(|signal| signal != libc::SIGWINCH && !INTERRUPTED.swap(true, Relaxed));
    let shown = ratatui::try_init().and_then(|terminal| show(terminal, history, &samples, &choice));
    ratatui::try_restore().and(shown).context("cannot use the terminal").map(|()| 0)
}

fn print_plain(view: impl Widget, height: u16) {
    let mut buffer = Buffer::empty(Rect::new(0, 0, PLAIN.0, height));
    view.render(buffer.area, &mut buffer);
    for line in buffer.content.chunks(PLAIN.0.into()) {
        print(String::from_iter(line.iter().map(|cell| cell.symbol())).trim_end());
    }
}

fn show(
    mut terminal: DefaultTerminal,
    mut history: History,
    samples: &mpsc::Receiver<Vec<(String, Result<Sample>)>>,
    choice: &Mutex<Option<String>>,
) -> std::io::Result<()> {
    let (mut chosen, mut is_stale) = (0usize, true);
    while !INTERRUPTED.load(Relaxed) {
        if let Ok(next) = samples.try_recv() {
            let name = history.vms.get(chosen).map(|vm| vm.name.clone());
            history.add(next);
            (chosen, is_stale) = (history.vms.iter().position(|vm| Some(&vm.name) == name.as_ref()).unwrap_or(0), true);
        }
        if std::mem::take(&mut is_stale) {
            terminal
                .draw(|frame| frame.render_widget(View { history: &history, chosen, is_live: true }, frame.area()))?;
        }
        if !event::poll(GLANCE)? {
            continue;
        }
        let count = history.vms.len().max(1);
        match event::read()?.as_key_press_event().map(|key| (key.code, key.modifiers)) {
            Some((KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)) => break,
            Some((KeyCode::Down | KeyCode::Tab | KeyCode::Char('j'), _)) => chosen = (chosen + 1) % count,
            Some((KeyCode::Up | KeyCode::BackTab | KeyCode::Char('k'), _)) => chosen = (chosen + count - 1) % count,
            _ => {}
        }
        (is_stale, *choice.lock()) = (true, history.vms.get(chosen).map(|vm| vm.name.clone()));
    }
    Ok(())
}

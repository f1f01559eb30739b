//! One frame: the list of VMs, and the chosen one's map, resident size and arenas.

use guest_mm::ByteSize;
use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length, Max};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Line;
use ratatui::widgets::{
    Axis, Block, Chart, Dataset, GraphType, Paragraph, Row, StatefulWidget, Table, TableState, Widget, Wrap,
};

use super::history::{History, Sample, Watched};
use super::map;
use crate::vm::ArenaReport;

#[derive(Clone, Copy)]
pub(super) struct View<'h> {
    pub(super) history: &'h History,
    pub(super) chosen: usize,
    /// Otherwise it has no keys, and lists the chosen VM alone.
    pub(super) is_live: bool,
}

pub(super) fn brief(bytes: u64) -> String {
    match bytes as f64 / ByteSize::from_mib(1).bytes() as f64 {
        mib if mib < 10_000.0 => format!("{mib:.0}M"),
        mib => format!("{:.1}G", mib / 1024.0),
    }
}

fn per_second(rate: Option<f64>) -> String {
    rate.map_or("-".into(), |rate| format!("{rate:.0}"))
}

/// A name, and figures that end under one another.
fn row(cells: impl IntoIterator<Item = impl Into<String>>) -> Row<'static> {
    let line =
        |(place, text): (usize, String)| if place == 0 { Line::from(text) } else { Line::from(text).right_aligned() };
    Row::new(cells.into_iter().map(Into::into).enumerate().map(line))
}

fn summary(vm: &Watched) -> Row<'static> {
    let Ok(Sample { state, memory, .. }) = &vm.now else { return row([&*vm.name, "silent"]) };
    let limit = memory.limit_mib.map_or("-".into(), |mib| brief(ByteSize::from_mib(mib).bytes()));
    let state = if memory.stalled {
        "stalled"
    } else if memory.hibernating {
        "asleep"
    } else {
        state
    };
    let [guest, resident, private, shared, cold] =
        [memory.guest_bytes, memory.resident_bytes, memory.private_bytes, memory.shared_bytes, memory.cold_bytes]
            .map(brief);
    let stalls =
        vm.rate(|sample| Some(sample.memory.stall_us)).map_or("-".into(), |rate| format!("{:.1}%", rate / 1e4));
    let sizes = [guest, resident, private, shared, limit, cold, stalls];
    let rates = [
        vm.rate(|sample| Some(sample.memory.faults)),
        vm.rate(|sample| Some(sample.memory.refaults)),
        vm.rate(|sample| Some(sample.memory.shootdowns_issued)),
    ];
    row([vm.name.clone(), state.into()].into_iter().chain(sizes).chain(rates.map(per_second)))
}

pub(super) fn list(vms: &[Watched]) -> Table<'static> {
    let head = [
        "VM",
        "state",
        "guest",
        "resident",
        "private",
        "shared",
        "limit",
        "cold",
        "stalls",
        "faults/s",
        "refaults/s",
        "shootdowns/s",
    ];
    let widths =
        [Fill(1), Length(7)].into_iter().chain(head[2..].iter().map(|title| Length(title.len().max(6) as u16)));
    Table::new(vms.iter().map(summary), widths).header(row(head).bold())
}

impl Widget for View<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let Some(vm) = self.history.vms.get(self.chosen) else {
            return Line::from("No VM is running. q quits.").render(area, buffer);
        };
        let listed = if self.is_live { &self.history.vms[..] } else { std::slice::from_ref(vm) };
        let stall = vm.now.as_ref().ok().and_then(|now| now.stall.as_ref());
        let heights = [Length((listed.len() as u16 + 1).min(area.height / 3)), Length(2 * u16::from(stall.is_some()))];
        let [list, notice, middle, bottom, keys] =
            area.layout(&Layout::vertical([heights[0], heights[1], Fill(1), Fill(1), Length(self.is_live.into())]));

        let mut state = TableState::new().with_selected(self.is_live.then_some(self.chosen));
        StatefulWidget::render(
            self::list(listed).row_highlight_style(Style::new().reversed()),
            list,
            buffer,
            &mut state,
        );
        Line::from(format!("↑ ↓ choose a VM, q quits; {}", self.history.totals())).dim().render(keys, buffer);

        let complain = |text: String| Paragraph::new(text).red().wrap(Wrap { trim: true });
        let now = match &vm.now {
            Ok(now) => now,
            Err(cause) => return complain(cause.clone()).render(middle, buffer),
        };
        stall.into_iter().for_each(|cause| complain(format!("Paused, since {cause}")).render(notice, buffer));
        let (rows, each) = map::rows(&now.map, Block::bordered().inner(middle).as_size());
        let frame = Block::bordered().title(format!(" Guest-physical memory, {each} a sign "));
        Paragraph::new(rows).block(frame.title_bottom(map::legend(&now.map))).render(middle, buffer);
        let [left, right] = bottom.layout(&Layout::horizontal([Fill(1), Max(44)]));
        resident(vm, now, left, buffer);
        Widget::render(arenas(vm, now), right, buffer);
    }
}

fn resident(vm: &Watched, now: &Sample, area: Rect, buffer: &mut Buffer) {
    let points = Vec::from_iter(vm.resident.iter().map(|&(at, bytes)| (-(now.at - at).as_secs_f64(), bytes as f64)));
    let (start, limit) = (points[0].0.min(-1.0), now.memory.limit_mib.map(|mib| ByteSize::from_mib(mib).bytes()));
    let top = vm.resident.iter().map(|&(_, bytes)| bytes).chain(limit).max().unwrap_or(0).next_multiple_of(16 << 20);
    let bound = Vec::from_iter(limit.iter().flat_map(|&limit| [(start, limit as f64), (0.0, limit as f64)]));
    let line = |points| Dataset::default().marker(Marker::Braille).graph_type(GraphType::Line).data(points);
    Chart::new(vec![line(&bound).red(), line(&points).green()])
        .block(Block::bordered().title(if limit.is_some() { " Resident, under the limit " } else { " Resident " }))
        .x_axis(Axis::default().bounds([start, 0.0]).labels([format!("{start:.0} s"), "now".into()]))
        .y_axis(Axis::default().bounds([0.0, top as f64]).labels([0, top / 2, top].map(brief)))
        .render(area, buffer);
}

/// The busiest first, since there may be hundreds.
fn arenas(vm: &Watched, now: &Sample) -> Table<'static> {
    let counts: [fn(&ArenaReport) -> u64; 3] = [|it| it.faults, |it| it.shootdowns_asked, |it| it.shootdowns_issued];
    let rates = |place: usize| counts.map(|count| vm.rate(|sample| sample.arenas.get(place).map(count)));
    let mut all = Vec::from_iter(now.arenas.iter().enumerate().map(|(place, arena)| (arena, rates(place))));
    all.sort_by_key(|(arena, rates)| {
        std::cmp::Reverse((rates.iter().flatten().sum::<f64>() as u64, counts.iter().any(|count| count(arena) > 0)))
    });
    let rows = all.into_iter().map(|(arena, rates)| row([arena.name.clone()].into_iter().chain(rates.map(per_second))));
    Table::new(rows, [Fill(1), Length(8), Length(8), Length(8)])
        .header(row(["arena", "faults", "asked", "issued"]).bold())
        .block(Block::bordered().title(" Faults and shootdowns a second "))
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::vm::{MappedRegion, MemoryMap};

    fn history() -> History {
        let (mut history, start) = (History::default(), Instant::now());
        let cell = |state: usize| std::array::from_fn(|place| u64::from(place == state) << 20);
        let region = MappedRegion { address: 1 << 32, bytes: 6 << 20, cells: (0..6).map(cell).collect() };
        for (seconds, faults) in [(0, 100), (2, 1100)] {
            let sample = Sample {
                at: start + Duration::from_secs(seconds),
                state: "running".into(),
                stall: None,
                memory: crate::MemoryReport {
                    faults,
                    limit_mib: Some(64),
                    resident_bytes: 48 << 20,
                    ..Default::default()
                },
                map: MemoryMap { cell_bytes: 1 << 20, states: Vec::new(), regions: vec![region.clone()] },
                arenas: vec![ArenaReport { name: "pager 0".into(), faults, shootdowns_asked: 0, shootdowns_issued: 0 }],
            };
            history.add(vec![("one".into(), Ok(sample)), ("two".into(), Err(anyhow::anyhow!("it has gone")))]);
        }
        history
    }

    fn words(chosen: usize, width: u16, height: u16) -> String {
        let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
        View { history: &history(), chosen, is_live: true }.render(buffer.area, &mut buffer);
        let lines =
            buffer.content.chunks(width.max(1).into()).map(|line| String::from_iter(line.iter().map(|it| it.symbol())));
        Vec::from_iter(lines).join(" ").split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn it_shows_rates_states_and_who_is_silent() {
        let shown = words(0, 100, 24);
        for part in [
            "one running 0M 48M 0M 0M 64M 0M 0.0% 500 0 0",
            "two silent",
            "100000000 █▓▒o░·",
            "pager 0 500 0 0",
            "▒ cold 1M",
        ] {
            assert!(shown.contains(part), "{part:?} is not in {shown}");
        }
        assert!(words(1, 100, 24).contains("it has gone"));
    }

    #[test]
    fn any_window_will_do() {
        for (width, height) in
            [0, 1, 5, 13, 40, 300].into_iter().flat_map(|width| [0, 1, 3, 9, 90].map(|height| (width, height)))
        {
            assert_eq!(words(0, width, height).is_empty(), width * height == 0);
        }
    }
}

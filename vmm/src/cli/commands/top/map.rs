//! Guest-physical memory as rows of cells, each in the state that most of it has.

use guest_mm::ByteSize;
use ratatui::layout::Size;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};

use crate::vm::MemoryMap;

/// For each of [`MemoryMap::STATES`]. The signs tell them apart without colours too.
const LOOKS: [(&str, Color); MemoryMap::STATES.len()] = [
    ("█", Color::Green),
    ("▓", Color::Yellow),
    ("▒", Color::Blue),
    ("o", Color::Magenta),
    ("░", Color::DarkGray),
    ("·", Color::DarkGray),
];
/// The columns of a row's address.
const MARGIN: u16 = 12;

pub(super) fn legend(map: &MemoryMap) -> Line<'static> {
    let entry = |(((sign, colour), name), bytes): (((&'static str, Color), &str), u64)| {
        [" ".into(), sign.fg(colour), Span::from(format!(" {name} {} ", super::view::brief(bytes)))]
    };
    Line::from_iter(LOOKS.into_iter().zip(MemoryMap::STATES).zip(map.totals()).flat_map(entry))
}

/// Each region starts a row. Also gives what one sign stands for.
pub(super) fn rows(map: &MemoryMap, room: Size) -> (Vec<Line<'static>>, ByteSize) {
    // A power of two keeps the addresses round.
    let width = 1 << room.width.saturating_sub(MARGIN).max(1).ilog2();
    let height =
        |merged: usize| map.regions.iter().map(|region| region.cells.len().div_ceil(merged * width)).sum::<usize>();
    let fits = |&merged: &usize| height(merged) <= usize::from(room.height).max(map.regions.len());
    let merged = (0..).map(|power| 1 << power).find(fits).expect("at last each region has one row");
    let mut lines = Vec::new();
    for region in &map.regions {
        let addresses = (region.address..).step_by(map.cell_bytes as usize * merged * width);
        for (row, address) in region.cells.chunks(merged * width).zip(addresses) {
            let sign = |cells| {
                let (sum, looks) = (MemoryMap::sum(cells), LOOKS.into_iter());
                let ((sign, colour), _) =
                    looks.zip(sum).rev().max_by_key(|&(_, bytes)| bytes).expect("there are states");
                sign.fg(colour)
            };
            lines.push(Line::from_iter(
                [format!("{address:>11x} ").dim()].into_iter().chain(row.chunks(merged).map(sign)),
            ));
        }
    }
    (lines, ByteSize::new(map.cell_bytes * merged as u64))
}

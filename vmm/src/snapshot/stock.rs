//! A snapshot's memory, for a destination that need not be sent the same pages.

use std::path::Path;

use guest_mm::Stock;

use super::{State, memory_file};
use crate::Error;

/// It reads no page, and so checks none.
pub(crate) fn open_stock(state_path: &Path, memory_path: &Path) -> Result<Stock, Error> {
    let (state, mut stock) = (State::read_for(state_path, memory_path)?, Stock::default());
    let own = (memory_file::open(memory_path)?, state.content());
    for (file, content) in [own].into_iter().chain(state.open_base(state_path)?.map(|base| (base.file, base.content))) {
        stock.add_below(file, content.manifest, &content.regions)?;
    }
    Ok(stock)
}

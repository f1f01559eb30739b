//! Calls that older hosts take for one mapping at a time.

use std::io;

use crate::PageRange;
use crate::addr::BLOCK_PAGES;

/// Calls `attempt` on `pages`, and on smaller and smaller parts wherever it fails with `ENOENT`. Before Linux 6.4,
/// `UFFDIO_WRITEPROTECT` does that for a range that crosses the edge of a barred page or slot.
pub(crate) fn across_mappings(
    pages: PageRange,
    attempt: &mut impl FnMut(PageRange) -> io::Result<()>,
) -> io::Result<()> {
    match attempt(pages) {
        Err(error) if error.raw_os_error() == Some(libc::ENOENT) && pages.pages() > 1 => {
            // Between blocks if that can be, since a cut inside one would split its huge page.
            let middle = pages.start + pages.pages() / 2;
            let edges = [middle / BLOCK_PAGES * BLOCK_PAGES, middle.next_multiple_of(BLOCK_PAGES)];
            let cut = edges.into_iter().find(|&edge| pages.start < edge && edge < pages.end).unwrap_or(middle);
            across_mappings(PageRange::raw(pages.start, cut), attempt)?;
            across_mappings(PageRange::raw(cut, pages.end), attempt)
        }
        result => result,
    }
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;

    #[test]
    fn i11_every_page_is_reached_once_and_only_a_block_with_an_edge_is_cut() {
        let (edges, mut reached, mut calls) = ([1024, 5000, 5001], Vec::new(), 0);
        let mut old_host = |pages: PageRange| {
            calls += 1;
            if edges.iter().any(|&edge| pages.start < edge && edge < pages.end) {
                return Err(io::Error::from_raw_os_error(libc::ENOENT));
            }
            reached.push(pages);
            Ok(())
        };
        across_mappings(PageRange::raw(100, 100_000), &mut old_host).unwrap();
        assert!(reached.iter().flat_map(|pages| pages.start..pages.end).eq(100..100_000));
        let mut cuts = reached[1..].iter().map(|pages| pages.start).filter(|cut| !cut.is_multiple_of(BLOCK_PAGES));
        assert!(cuts.all(|cut| cut / BLOCK_PAGES == 5000 / BLOCK_PAGES));
        assert!(calls < 64, "{calls} calls");
    }

    #[test]
    fn a_page_that_is_in_no_mapping_is_an_error() {
        let result = across_mappings(PageRange::raw(0, 9), &mut |_| Err(io::Error::from_raw_os_error(libc::ENOENT)));
        assert_eq!(result.unwrap_err().raw_os_error(), Some(libc::ENOENT));
    }
}

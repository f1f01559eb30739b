//! Getting every page of a fill in, through the ways in which the kernel stops short.

use std::io;

use crate::host::Partial;

/// Calls `attempt` with an offset and a length until each of `len` bytes is in place. Returns
/// whether it skipped a host page, of `page` bytes, that was there already and whose waiters nobody
/// has woken.
pub(crate) fn install(
    len: usize,
    page: usize,
    mut attempt: impl FnMut(usize, usize) -> Result<(), Partial>,
) -> io::Result<bool> {
    let (mut offset, mut step, mut skipped) = (0, len, false);
    while offset < len {
        let wanted = step.min(len - offset);
        offset += match attempt(offset, wanted) {
            Ok(()) => wanted,
            Err(Partial { done, .. }) if done > 0 => done,
            Err(Partial { error, .. }) => match error.raw_os_error() {
                Some(libc::EAGAIN | libc::EINTR) => 0,
                Some(libc::EEXIST) => {
                    skipped = true;
                    page
                }
                // The range crosses two host mappings, which a change of protection left apart.
                Some(libc::ENOENT) if wanted > page => {
                    step = page;
                    0
                }
                _ => return Err(error),
            },
        };
    }
    Ok(skipped)
}

#[cfg(all(test, not(model)))]
mod tests {
    use super::*;
    use crate::host::PAGE;

    /// Replays `outcomes` of (pages done, errno), and returns the attempts in pages.
    fn replay(pages: usize, outcomes: &[(usize, i32)]) -> (io::Result<bool>, Vec<(usize, usize)>) {
        let (mut outcomes, mut attempts) = (outcomes.iter(), Vec::new());
        let result = install(pages * PAGE, PAGE, |offset, len| {
            attempts.push((offset / PAGE, len / PAGE));
            outcomes.next().map_or(Ok(()), |&(done, errno)| {
                Err(Partial { done: done * PAGE, error: io::Error::from_raw_os_error(errno) })
            })
        });
        (result, attempts)
    }

    #[test]
    fn eagain_and_partial_counts_are_retried_from_where_they_stopped() {
        let (result, attempts) = replay(8, &[(0, libc::EAGAIN), (3, libc::EAGAIN), (0, libc::EEXIST)]);
        assert!(result.unwrap());
        assert_eq!(attempts, [(0, 8), (0, 8), (3, 5), (4, 4)]);
    }

    #[test]
    fn a_fill_across_mappings_goes_page_by_page() {
        let (result, attempts) = replay(2, &[(0, libc::ENOENT)]);
        assert!(!result.unwrap());
        assert_eq!(attempts, [(0, 2), (0, 1), (1, 1)]);
    }

    #[test]
    fn other_errors_are_reported() {
        let (result, _) = replay(2, &[(0, libc::ENOMEM)]);
        assert_eq!(result.unwrap_err().raw_os_error(), Some(libc::ENOMEM));
    }
}

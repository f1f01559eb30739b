//! Does the same for many vCPUs on several threads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::{Builder, scope};

use super::host_cores;

/// Fewer take less time than starting a thread.
const VCPUS_PER_THREAD: usize = 16;

/// Gives what `work` makes of each of `all` and its number, in their order, or else the first error. The first is done before any other,
/// since KVM measures the others against that vCPU.
pub(super) fn for_each_vcpu<V: Sync, T: Send, E: Send>(
    all: &[V],
    work: impl Fn(u32, &V) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    // Relaxed: it only hands out numbers.
    let next = AtomicUsize::new(0);
    let step = || {
        let number = next.fetch_add(1, Relaxed);
        all.get(number).map(|it| (number, work(number as u32, it)))
    };
    let (mut done, rest) = (Vec::from_iter(step()), || Vec::from_iter(std::iter::from_fn(step)));
    // KVM sleeps in some of these calls, so a second thread pays even on one core.
    let threads = (all.len() / VCPUS_PER_THREAD).min(host_cores().get().max(2));
    scope(|scope| {
        // Where the host refuses a thread, the others do its share.
        let helpers = Vec::from_iter(
            (1..threads).flat_map(|_| Builder::new().name("vcpu setup".into()).spawn_scoped(scope, rest)),
        );
        done.extend(rest());
        done.extend(helpers.into_iter().flat_map(|helper| helper.join().expect("the panic has been reported")));
    });
    done.sort_by_key(|&(number, _)| number);
    done.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn the_first_goes_alone_the_others_meet_and_all_keep_their_order() {
        let (all, meeting, started) = (Vec::from_iter(0..64), Barrier::new(2), AtomicUsize::new(0));
        let work = |number, &vcpu: &u32| {
            assert_eq!((number, started.fetch_add(1, Relaxed) == 0), (vcpu, vcpu == 0));
            [1, 63].contains(&vcpu).then(|| meeting.wait());
            Ok::<_, ()>(vcpu)
        };
        assert_eq!(for_each_vcpu(&all, work).as_ref(), Ok(&all));
        assert_eq!(for_each_vcpu(&all, |_, &vcpu| if vcpu < 40 { Ok(()) } else { Err(vcpu) }), Err(40));
    }
}

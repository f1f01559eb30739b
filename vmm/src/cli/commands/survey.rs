//! Asks several VMs side by side, so that one that is silent holds up no other.

use std::sync::mpsc;
use std::time::{Duration, Instant};

/// How long a monitor that is not suspended may take to greet, before it is shown as silent.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
/// The answers that come within this time keep their order.
const GRACE: Duration = Duration::from_millis(500);

/// Gives `take` each VM with what `ask` says about it: in their order, except that the late ones come last.
pub(super) fn survey<V: Sync, T: Send>(vms: &[V], ask: impl Fn(&V) -> T + Sync, mut take: impl FnMut(&V, T)) {
    let (answered, answers) = mpsc::channel();
    std::thread::scope(|scope| {
        for (place, vm) in vms.iter().enumerate() {
            let (answered, ask) = (answered.clone(), &ask);
            let job = move || _ = answered.send((place, ask(vm)));
            if std::thread::Builder::new().spawn_scoped(scope, job.clone()).is_err() {
                job();
            }
        }
        drop(answered);
        let deadline = Instant::now() + GRACE;
        let next = || answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
        let mut prompt = Vec::from_iter(std::iter::from_fn(next));
        prompt.sort_by_key(|&(place, _)| place);
        prompt.into_iter().chain(&answers).for_each(|(place, answer)| take(&vms[place], answer));
    });
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn the_rest_is_taken_while_the_first_is_still_silent() {
        let (release, mut taken) = (Barrier::new(2), Vec::new());
        let ask = |&vm: &u32| (vm == 1).then(|| release.wait());
        survey(&[1, 2, 3], ask, |&vm, _| {
            taken.push(vm);
            (taken.len() == 2).then(|| release.wait());
        });
        assert_eq!((taken.len(), taken[2]), (3, 1));
    }
}

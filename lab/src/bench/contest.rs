//! Runs that take turns, and threads that run against the clock.

use std::collections::BTreeMap;
use std::sync::Barrier;
use std::time::Instant;

use anyhow::Result;

use super::{Settings, host};

/// The outcome of one run.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// The figure itself.
    pub value: f64,
    /// Further figures, by their names in the JSON.
    pub details: BTreeMap<String, f64>,
}

impl From<f64> for Sample {
    fn from(value: f64) -> Self {
        Self { value, details: BTreeMap::new() }
    }
}

impl Sample {
    /// Adds a further figure.
    pub fn with(mut self, name: &str, value: f64) -> Self {
        self.details.insert(name.into(), value);
        self
    }
}

/// Does one run each time that it is called.
pub type Contender<'a, T = Sample> = Box<dyn FnMut() -> Result<T> + 'a>;

/// Runs each contender so many times. They take turns, and each pass starts with another one, so
/// that neither a drift of the machine nor a predecessor favours any.
pub fn contest<T>(repeat: usize, mut contenders: Vec<Contender<'_, T>>) -> Result<Vec<Vec<T>>> {
    let mut samples: Vec<_> = contenders.iter().map(|_| Vec::new()).collect();
    for pass in 0..repeat {
        for turn in (0..samples.len()).map(|turn| (turn + pass) % contenders.len()).collect::<Vec<_>>() {
            samples[turn].push(contenders[turn]()?);
        }
    }
    Ok(samples)
}

pub(super) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}

/// Each thread repeats the step that `prepare` makes for it. Returns each one's steps per second.
pub(super) fn against_the_clock<Step: FnMut()>(
    settings: &Settings,
    threads: usize,
    prepare: impl Fn(usize) -> Step + Sync,
) -> Result<Vec<f64>> {
    const BETWEEN_LOOKS: u32 = 64;
    let ready = Barrier::new(threads);
    let work = |thread| {
        let (pinned, mut step) = (host::pin(settings, thread), prepare(thread));
        ready.wait();
        let (start, mut steps) = (Instant::now(), 0.0);
        while steps == 0.0 || start.elapsed() < settings.duration() {
            (0..BETWEEN_LOOKS).for_each(|_| step());
            steps += f64::from(BETWEEN_LOOKS);
        }
        pinned.map(|()| steps / start.elapsed().as_secs_f64())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|thread| scope.spawn(move || work(thread))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no benchmark panics")).collect()
    })
}

/// Operations per second of all threads, where a step has so many.
pub(super) fn timed<Step: FnMut()>(
    settings: &Settings,
    (threads, operations): (usize, f64),
    prepare: impl Fn(usize) -> Step + Sync,
) -> Result<Sample> {
    Ok((operations * against_the_clock(settings, threads, prepare)?.iter().sum::<f64>()).into())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn contenders_take_turns_and_keep_their_own_samples() {
        let order = &RefCell::new(String::new());
        let contender = |name| -> Contender<'_, char> {
            Box::new(move || {
                order.borrow_mut().push(name);
                Ok(name)
            })
        };
        let samples = contest(3, "abc".chars().map(contender).collect()).unwrap();
        assert_eq!((order.take().as_str(), &samples[1][..]), ("abcbcacab", &['b'; 3][..]));
    }

    #[test]
    fn the_median_of_an_even_number_lies_between_the_middle_two() {
        assert_eq!([median([9.0, 1.0, 2.0]), median([9.0, 1.0, 2.0, 4.0])], [2.0, 3.0]);
    }
}

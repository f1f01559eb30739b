//! The objects' places. They never move or go, so a weak reference can always be tested.

// Fills vacant places.
#![allow(unsafe_code)]

use super::object::{Object, Weak};
use crate::sync::{CachePadded, Mutex, OnceLock};

#[derive(Default)]
struct Vacancies {
    /// The next name of each place that has been given up.
    names: Vec<Weak>,
    /// The places that have ever been used.
    used: usize,
}

pub(super) struct Slab<T> {
    /// Segment `n` has `1 << n` places.
    segments: [OnceLock<Box<[Object<T>]>>; Weak::PLACE_BITS as usize + 1],
    vacancies: CachePadded<Mutex<Vacancies>>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { segments: std::array::from_fn(|_| OnceLock::new()), vacancies: CachePadded::default() }
    }
}

/// A segment, and a position in it.
fn locate(weak: Weak) -> (usize, usize) {
    let segment = (weak.place() + 1).ilog2() as usize;
    (segment, weak.place() + 1 - (1 << segment))
}

impl<T> Slab<T> {
    /// The place that `weak` names, whoever is in it.
    pub(super) fn get(&self, weak: Weak) -> Option<&Object<T>> {
        let (segment, position) = locate(weak);
        Some(&self.segments[segment].get()?[position])
    }

    pub(super) fn insert(&self, value: T) -> Weak {
        let mut vacancies = self.vacancies.lock();
        let weak = vacancies.names.pop().unwrap_or_else(|| {
            vacancies.used += 1;
            Weak::first_at(vacancies.used - 1)
        });
        let (segment, position) = locate(weak);
        let places = self.segments[segment].get_or_init(|| (0..1 << segment).map(|_| Object::default()).collect());
        drop(vacancies);
        // SAFETY: a place is new or listed once, and its last occupant was taken out before that.
        unsafe { places[position].occupy(weak, value) };
        weak
    }

    /// For an object that its review has released.
    pub(super) fn vacate(&self, weak: Weak) {
        self.vacancies.lock().names.push(weak.successor());
    }

    pub(super) fn len(&self) -> usize {
        let vacancies = self.vacancies.lock();
        vacancies.used - vacancies.names.len()
    }
}

//! A model checker's primitives, behind the interface of the real ones. No wait times out.

use std::ops::{Deref, DerefMut};

#[cfg(loom)]
use loom as checker;
#[cfg(shuttle)]
use shuttle as checker;

pub(crate) use checker::sync::{RwLockReadGuard, RwLockWriteGuard};
pub(crate) use plain_memory::{note_new, note_read, note_write};

const POISON: &str = "a panic ends the model";

#[derive(Default)]
pub(crate) struct Backoff(());

impl Backoff {
    pub(crate) fn wait(&self) {
        checker::thread::yield_now();
    }
}

#[derive(Default)]
pub(crate) struct Mutex<T>(checker::sync::Mutex<T>);

/// Empty only during a wait.
pub(crate) struct MutexGuard<'m, T>(Option<checker::sync::MutexGuard<'m, T>>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(checker::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(Some(self.0.lock().expect(POISON)))
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Some(MutexGuard(Some(self.0.try_lock().ok()?)))
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is not waiting")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is not waiting")
    }
}

#[derive(Default)]
pub(crate) struct Condvar(checker::sync::Condvar);

impl Condvar {
    pub(crate) fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        guard.0 = guard.0.take().map(|guard| self.0.wait(guard).expect(POISON));
    }

    pub(crate) fn wait_while<T>(&self, guard: &mut MutexGuard<'_, T>, mut waits: impl FnMut(&mut T) -> bool) {
        while waits(guard) {
            self.wait(guard);
        }
    }

    pub(crate) fn wait_while_for<T, D>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        waits: impl FnMut(&mut T) -> bool,
        time: D,
    ) -> bool {
        self.wait_while_until(guard, waits, time)
    }

    /// Says whether it timed out.
    pub(crate) fn wait_while_until<T, D>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        waits: impl FnMut(&mut T) -> bool,
        _: D,
    ) -> bool {
        self.wait_while(guard, waits);
        false
    }

    pub(crate) fn notify_one(&self) {
        self.0.notify_one();
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// No lock is used both upgradably and for plain writes, so those two need not exclude each other.
#[derive(Default)]
pub(crate) struct RwLock<T> {
    data: checker::sync::RwLock<T>,
    upgrader: Mutex<()>,
}

pub(crate) struct RwLockUpgradableReadGuard<'l, T> {
    lock: &'l RwLock<T>,
    /// Empty only while it is upgraded.
    reading: Option<RwLockReadGuard<'l, T>>,
    _alone: MutexGuard<'l, ()>,
}

impl<T> RwLock<T> {
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, T> {
        self.data.read().expect(POISON)
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.data.write().expect(POISON)
    }

    pub(crate) fn upgradable_read(&self) -> RwLockUpgradableReadGuard<'_, T> {
        RwLockUpgradableReadGuard { _alone: self.upgrader.lock(), reading: Some(self.read()), lock: self }
    }
}

impl<T> RwLockUpgradableReadGuard<'_, T> {
    pub(crate) fn with_upgraded(&mut self, change: impl FnOnce(&mut T)) {
        self.reading = None;
        change(&mut self.lock.write());
        self.reading = Some(self.lock.read());
    }
}

impl<T> Deref for RwLockUpgradableReadGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.reading.as_ref().expect("it is not upgraded")
    }
}

/// The checker sees the flag and the lock, and so the order that the real one gives.
pub(crate) struct OnceLock<T> {
    value: std::sync::OnceLock<T>,
    ready: atomic::AtomicBool,
    filling: Mutex<()>,
}

impl<T> OnceLock<T> {
    pub(crate) fn new() -> Self {
        Self { value: std::sync::OnceLock::new(), ready: Default::default(), filling: Mutex::default() }
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.ready.load(atomic::Ordering::Acquire).then(|| self.value.get())?
    }

    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| {
            let _filling = self.filling.lock();
            let value = self.value.get_or_init(make);
            self.ready.store(true, atomic::Ordering::Release);
            value
        })
    }
}

pub(crate) mod atomic {
    use super::checker::sync::atomic as real;
    pub(crate) use real::{Ordering, fence};

    /// loom remembers only an atomic's last access. So a thread that loads and then stores hides another's
    /// earlier load from it, and the two are never tried the other way round. Hence each access also
    /// writes a shadow, which makes all of them conflict and, being relaxed, orders nothing.
    #[derive(Default)]
    struct Shadow(real::AtomicBool);

    impl Shadow {
        fn touch(&self) {
            if cfg!(loom) {
                self.0.swap(true, Ordering::Relaxed);
            }
        }
    }

    macro_rules! modelled {
        ($name:ident $(<$t:ident>)?: $value:ty) => {
            pub(crate) struct $name$(<$t>)?(real::$name$(<$t>)?, Shadow);

            impl$(<$t>)? Default for $name$(<$t>)? {
                fn default() -> Self {
                    Self(real::$name::new(Default::default()), Shadow::default())
                }
            }

            impl$(<$t>)? $name$(<$t>)? {
                /// loom takes a SeqCst access for AcqRel, and knows SeqCst only as a fence.
                pub(crate) fn load(&self, order: Ordering) -> $value {
                    let real = &**self;
                    if cfg!(loom) && order == Ordering::SeqCst {
                        fence(order);
                    }
                    real.load(order)
                }
            }

            impl$(<$t>)? std::ops::Deref for $name$(<$t>)? {
                type Target = real::$name$(<$t>)?;

                fn deref(&self) -> &Self::Target {
                    self.1.touch();
                    &self.0
                }
            }
        };
    }

    modelled!(AtomicBool: bool);
    modelled!(AtomicUsize: usize);
    modelled!(AtomicU64: u64);
    modelled!(AtomicPtr<T>: *mut T);

    impl AtomicU64 {
        pub(crate) fn new(value: u64) -> Self {
            Self(real::AtomicU64::new(value), Shadow::default())
        }
    }

    impl<T> AtomicPtr<T> {
        pub(crate) fn fetch_or(&self, bits: usize, order: Ordering) {
            let set = |pointer: *mut T| Some(pointer.map_addr(|address| address | bits));
            self.fetch_update(order, Ordering::Relaxed, set).expect("it always has a new value");
        }
    }
}

/// Gives each address that is noted a cell, on which loom reports a data race.
#[cfg(loom)]
pub(crate) mod plain_memory {
    use std::cell::RefCell;
    use std::collections::HashMap;

    use loom::cell::UnsafeCell;

    #[derive(Default)]
    struct Cells {
        /// Made ahead, because loom counts making one as a write.
        spare: Vec<UnsafeCell<()>>,
        given: HashMap<usize, UnsafeCell<()>>,
    }

    // All of a model's threads run on one real one.
    thread_local! {
        static CELLS: RefCell<Cells> = RefCell::default();
    }

    /// Call it at the start of each run.
    #[cfg(test)]
    pub(crate) fn reset() {
        CELLS.set(Cells { spare: (0..64).map(|_| UnsafeCell::new(())).collect(), given: HashMap::new() });
    }

    fn with_cell<T>(at: *const T, access: impl FnOnce(&UnsafeCell<()>)) {
        CELLS.with_borrow_mut(|Cells { spare, given }| {
            access(given.entry(at.addr()).or_insert_with(|| spare.pop().expect("the model needs more cells")));
        });
    }

    pub(crate) fn note_new<T>(at: *const T) {
        let new = at.addr()..at.addr() + size_of::<T>();
        CELLS.with_borrow_mut(|cells| cells.given.retain(|address, _| !new.contains(address)));
    }

    pub(crate) fn note_read<T>(at: *const T) {
        with_cell(at, |cell| cell.with(drop));
    }

    pub(crate) fn note_write<T>(at: *const T) {
        with_cell(at, |cell| cell.with_mut(drop));
    }
}

#[cfg(shuttle)]
use super::plain_memory;

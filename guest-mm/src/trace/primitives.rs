//! Atomics and locks that have the layout of the real ones, and record each use.

use parking_lot::{MutexGuard, RwLockReadGuard, RwLockUpgradableReadGuard, RwLockWriteGuard};

/// A line keeps its holders, whatever the allocator puts in it.
pub(crate) fn note_new<T>(_: *const T) {}

pub(crate) fn note_read<T>(at: *const T) {
    super::record(at.addr(), size_of::<T>(), false);
}

pub(crate) fn note_write<T>(at: *const T) {
    super::record(at.addr(), size_of::<T>(), true);
}

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        note_write(self);
        self.0.lock()
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        note_write(self);
        self.0.try_lock()
    }
}

/// A reader writes the lock's word too.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct RwLock<T>(parking_lot::RwLock<T>);

impl<T> RwLock<T> {
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, T> {
        note_write(self);
        self.0.read()
    }

    pub(crate) fn upgradable_read(&self) -> RwLockUpgradableReadGuard<'_, T> {
        note_write(self);
        self.0.upgradable_read()
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, T> {
        note_write(self);
        self.0.write()
    }
}

/// Every method but `load` counts as a write, as even an exchange that fails takes the line.
pub(crate) mod atomic {
    use std::sync::atomic as real;
    pub(crate) use std::sync::atomic::{Ordering, fence};

    use super::{note_read, note_write};

    macro_rules! traced {
        ($name:ident $(<$t:ident>)?: $value:ty { $(fn $method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)* }) => {
            #[repr(transparent)]
            pub(crate) struct $name$(<$t>)?(real::$name$(<$t>)?);

            impl$(<$t>)? Default for $name$(<$t>)? {
                fn default() -> Self {
                    Self(Default::default())
                }
            }

            impl$(<$t>)? $name$(<$t>)? {
                pub(crate) fn load(&self, order: Ordering) -> $value {
                    note_read(self);
                    self.0.load(order)
                }

                $(pub(crate) fn $method(&self, $($argument: $type),*) $(-> $result)? {
                    note_write(self);
                    self.0.$method($($argument),*)
                })*
            }
        };
    }

    impl AtomicU64 {
        pub(crate) fn new(value: u64) -> Self {
            Self(real::AtomicU64::new(value))
        }
    }

    traced!(AtomicBool: bool {
        fn store(value: bool, order: Ordering);
    });
    traced!(AtomicUsize: usize {
        fn fetch_add(value: usize, order: Ordering) -> usize;
        fn fetch_sub(value: usize, order: Ordering) -> usize;
    });
    traced!(AtomicU64: u64 {
        fn store(value: u64, order: Ordering);
        fn fetch_add(value: u64, order: Ordering) -> u64;
        fn fetch_sub(value: u64, order: Ordering) -> u64;
        fn fetch_min(value: u64, order: Ordering) -> u64;
        fn fetch_or(bits: u64, order: Ordering) -> u64;
        fn fetch_update(set: Ordering, get: Ordering, change: impl FnMut(u64) -> Option<u64>) -> Result<u64, u64>;
        fn compare_exchange(old: u64, new: u64, set: Ordering, get: Ordering) -> Result<u64, u64>;
    });
    traced!(AtomicPtr<T>: *mut T {
        fn store(value: *mut T, order: Ordering);
        fn fetch_or(bits: usize, order: Ordering) -> *mut T;
        fn compare_exchange(old: *mut T, new: *mut T, set: Ordering, get: Ordering) -> Result<*mut T, *mut T>;
    });
}

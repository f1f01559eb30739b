//! The balloon's size, as the owner wants it and as the guest has it. All counts are pages.

use guest_mm::ByteSize;

#[derive(Default)]
pub(super) struct Size {
    pub(super) requested: u32,
    /// The target that the guest is shown.
    pub(super) shown: u32,
    /// The target that it last read.
    pub(super) seen: u32,
    pub(super) actual: u32,
}

impl Size {
    pub(super) fn new(target: ByteSize) -> Self {
        let mut size = Self::default();
        size.request(target);
        size
    }

    pub(super) fn request(&mut self, target: ByteSize) {
        self.requested = target.pages().try_into().unwrap_or(u32::MAX);
        self.shown = self.requested;
    }

    pub(super) fn requested(&self) -> ByteSize {
        ByteSize::from_pages(self.requested.into())
    }

    pub(super) fn actual(&self) -> ByteSize {
        ByteSize::from_pages(self.actual.into())
    }

    pub(super) fn is_reached(&self) -> bool {
        self.actual == self.shown
    }

    /// Takes the guest's word for the size. Returns whether the target gave way.
    ///
    /// A guest that deflates to below the target that it knows is out of memory. Linux would then
    /// inflate again, and so on for ever, so the target follows it down until the next request.
    pub(super) fn report(&mut self, actual: u32, may_yield: bool) -> bool {
        let yields = may_yield && actual < self.actual.min(self.seen).min(self.shown);
        if yields {
            self.shown = actual;
        }
        self.actual = actual;
        yields
    }
}

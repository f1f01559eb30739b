//! Arena calls: a vCPU allocates, frees and protects memory of the pool, on its own thread and in
//! its own arena. `docs/arena-calls.md` has the ABI.
//!
//! Threads: none. Each vCPU has a device of its own, so a call takes no lock here.

use guest_mm::{Arena, ByteSize, Error, Gpa, PageRange};
use vm_memory::{Bytes, GuestAddress};

use crate::complaint::complain;
use crate::virtio::Memory;
use crate::{Operation, Registers};

const POOL: u64 = 0;
const ALLOC: u64 = 1;
const MAP: u64 = 2;
const FREE: u64 = 3;
const PROTECT: u64 = 4;
const UNPROTECT: u64 = 5;

/// A call, its status, an address and a size.
type Record = [u64; 4];

#[derive(Clone, Copy)]
enum Refusal {
    UnknownCall = 1,
    BadRange = 2,
    NoRoom = 3,
    Allocated = 4,
    NotAllocated = 5,
    Unsupported = 6,
    InUse = 7,
    HostFailed = 8,
}

/// One vCPU's doorbell.
pub struct ArenaCalls {
    memory: Memory,
    records: PageRange,
    pool: PageRange,
}

impl ArenaCalls {
    /// `memory` has the vCPU's arena, and `pool` is the pool's region. The guest keeps its records
    /// in `records`, which nothing may ever unplug or protect: they are read without a guard, since
    /// that would be a cache line for all vCPUs to share (I8).
    pub fn new(memory: Memory, records: PageRange, pool: PageRange) -> Self {
        Self { memory, records, pool }
    }

    fn ring(&self, at: Gpa) {
        let size = ByteSize::new(size_of::<Record>() as u64);
        if !PageRange::covering(at, size).is_ok_and(|pages| self.records.covers(pages)) {
            return complain!("arena calls: ignored a record at {at}, which is not in low boot memory");
        }
        let (memory, at) = (self.memory.space().host_memory(), GuestAddress::from(at));
        let [call, _, address, size]: Record = memory.read_obj(at).expect("the record lies in a region");
        let reply: Record = match self.serve(call, Gpa::new(address), ByteSize::new(size)) {
            Ok(range) => [call, 0, range.start().get(), range.size().bytes()],
            Err(refusal) => [call, refusal as u64, address, size],
        };
        memory.write_obj(reply, at).expect("the record lies in a region");
    }

    fn serve(&self, call: u64, at: Gpa, size: ByteSize) -> Result<PageRange, Refusal> {
        let on_range = |operation, work: fn(Arena<'_>, PageRange) -> Result<(), Error>| {
            let range =
                PageRange::new(at, size).ok().filter(|&range| self.pool.covers(range)).ok_or(Refusal::BadRange)?;
            self.change(operation, |arena| work(arena, range).map(|()| range))
        };
        match call {
            POOL => Ok(self.pool),
            ALLOC if size == ByteSize::ZERO => Err(Refusal::BadRange),
            ALLOC => self.change(Operation::Alloc, |arena| arena.alloc(size)),
            MAP => on_range(Operation::Map, |arena, range| arena.plug(range)),
            FREE => on_range(Operation::Free, |arena, range| arena.unplug(range)),
            PROTECT => on_range(Operation::Protect, |arena, range| arena.protect(range)),
            UNPROTECT => on_range(Operation::Unprotect, |arena, range| arena.unprotect(range)),
            _ => Err(Refusal::UnknownCall),
        }
    }

    fn change(
        &self,
        operation: Operation,
        work: impl FnOnce(Arena<'_>) -> Result<PageRange, Error>,
    ) -> Result<PageRange, Refusal> {
        self.memory.change(operation, work).map_err(|error| match error {
            Error::Exhausted(_) | Error::OverLimit(_) => Refusal::NoRoom,
            Error::Plugged(_) => Refusal::Allocated,
            Error::NotPlugged(_) => Refusal::NotAllocated,
            Error::Unsupported(_) => Refusal::Unsupported,
            Error::InUse(_) => Refusal::InUse,
            error => {
                self.memory.fail(error);
                Refusal::HostFailed
            }
        })
    }
}

impl Registers for ArenaCalls {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let (0, Ok(word)) = (offset, <&mut [u8; 4]>::try_from(data)) {
            *word = (self.memory.arena_id().0 as u32).to_le_bytes();
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let (0, Ok(word)) = (offset, data.try_into()) {
            self.ring(Gpa::new(u32::from_le_bytes(word).into()));
        }
    }
}

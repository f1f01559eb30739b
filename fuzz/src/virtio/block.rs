//! A disk is an array of sectors. It never changes its size, nor its contents if it is read-only.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bellows_devices::block::{Block, Disk, Options};
use bellows_devices::driver::Transport;
use bellows_devices::virtio::Interrupt;
use rustix::fs::{MemfdFlags, memfd_create};
use virtio_bindings::virtio_blk::*;

use super::{Message, Request, Subject, only};
use crate::guest::Guest;
use crate::input::Input;

const SECTORS: u64 = 32;
/// With some bytes that are no whole sector, and that no guest may reach.
const BYTES: usize = SECTORS as usize * 512 + 100;

pub(super) struct Model {
    options: Options,
    file: File,
    contents: Vec<u8>,
    is_limited: bool,
}

fn ask(kind: u32, sector: u64, data: &[u8], room: usize) -> Message {
    Message::new(0, [&(u128::from(sector) << 64 | u128::from(kind)).to_le_bytes(), data].concat(), room + 1)
}

impl Model {
    fn on_disk(&self) -> Vec<u8> {
        assert_eq!(self.file.metadata().unwrap().len(), BYTES as u64, "the disk has another size");
        let mut bytes = vec![0; BYTES];
        self.file.read_exact_at(&mut bytes, 0).map(|()| bytes).unwrap()
    }

    /// After requests that the model cannot follow.
    fn catch_up(&mut self) {
        let (now, fixed) = (self.on_disk(), if self.options.read_only { 0 } else { SECTORS as usize * 512 });
        assert!(now[fixed..] == self.contents[fixed..], "the guest has written where it may not");
        self.contents = now;
    }

    fn serve(&mut self, request: &Request, is_exact: bool, input: &mut Input<'_>) {
        let (header, data) = request.sent.as_ref().unwrap().split_first_chunk().unwrap();
        let (header, (&status, reply)) = (u128::from_le_bytes(*header), request.reply.split_last().unwrap());
        let (kind, sector) = (header as u32, (header >> 64) as u64);
        let len = if kind == VIRTIO_BLK_T_OUT { data.len() } else { reply.len() };
        let fits = len % 512 == 0 && sector.saturating_add(len as u64 / 512) <= SECTORS;
        let expected = match kind {
            VIRTIO_BLK_T_IN if fits => {
                assert!(!is_exact || self.contents[sector as usize * 512..][..len] == *reply, "a read has wrong data");
                input.reach(if self.options.asynchronous { "a read through io_uring" } else { "a read" });
                (VIRTIO_BLK_S_OK, len + 1)
            }
            VIRTIO_BLK_T_OUT if fits && !self.options.read_only => {
                self.contents[sector as usize * 512..][..len].copy_from_slice(data);
                input.reach("a write");
                (VIRTIO_BLK_S_OK, 1)
            }
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => (VIRTIO_BLK_S_IOERR, 1),
            VIRTIO_BLK_T_FLUSH => (VIRTIO_BLK_S_OK, 1),
            VIRTIO_BLK_T_GET_ID => (VIRTIO_BLK_S_OK, len.min(20) + 1),
            _ => (VIRTIO_BLK_S_UNSUPP, 1),
        };
        assert_eq!((status.into(), request.written), expected, "type {kind}, sector {sector}, {len} bytes");
    }
}

impl Subject for Model {
    type Device = Block;

    fn new(input: &mut Input<'_>) -> Self {
        let mut options = Options::default();
        (options.read_only, options.flushes, options.asynchronous) =
            (input.one_in(4), !input.one_in(2), input.one_in(3));
        let (file, contents) = (File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap()), input.filler(BYTES));
        file.write_all_at(&contents, 0).unwrap();
        Self { options, file, contents, is_limited: false }
    }

    fn build(&self, guest: &Guest, line: Arc<Interrupt>) -> io::Result<Block> {
        Block::new("fuzz", Disk::new(self.file.try_clone()?)?, self.options, guest.memory(1), line)
    }

    fn started(&mut self, device: &Arc<Block>, _: u64, _: &mut Guest) {
        device.limit(only(0));
        self.is_limited = false;
        self.catch_up();
    }

    fn message(&mut self, input: &mut Input<'_>) -> Message {
        let kinds = [VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID];
        let (kind, sector) = (kinds[input.pick(&[0, 0, 0, 1, 1, 1, 2, 3])], input.below(SECTORS + 1));
        let (kind, sector) = (input.mostly(kind.into(), 16) as u32, input.mostly(sector, 8));
        let len = if input.one_in(8) { input.index(2000) } else { 512 * input.pick(&[1, 1, 2, 9, 0]) };
        if kind == VIRTIO_BLK_T_OUT { ask(kind, sector, &input.filler(len), 0) } else { ask(kind, sector, &[], len) }
    }

    fn event(&mut self, device: &Arc<Block>, _: &Transport, input: &mut Input<'_>) {
        if input.one_in(4) {
            device.replace(Disk::new(self.file.try_clone().unwrap()).unwrap());
        } else {
            let operations = input.pick(&[0, 0, 0, 1]);
            device.limit(only(operations));
            self.is_limited = operations > 0;
        }
    }

    fn may_keep(&self, _: usize) -> bool {
        self.is_limited
    }

    fn check(&mut self, done: &[Request], _: &mut Guest, input: &mut Input<'_>) {
        // Requests that are in flight together have no order.
        let is_exact = done.iter().all(|request| request.is_proper) && !(self.options.asynchronous && done.len() > 1);
        done.iter().filter(|request| request.is_proper).for_each(|request| self.serve(request, is_exact, input));
        assert!(!is_exact || self.on_disk() == self.contents, "the disk does not hold what was written");
        self.catch_up();
    }

    fn probe(&mut self, _: &Arc<Block>) -> Vec<Message> {
        vec![ask(VIRTIO_BLK_T_OUT, 1, &[7; 512], 0), ask(VIRTIO_BLK_T_IN, 0, &[], 1024)]
    }
}

//! Every benchmark: its name, its work, and its target.

use anyhow::Result;

use guest_mm::ByteSize;
use guest_mm::index::Design;

use super::rivals::arrbench::{self, Ranges};
use super::rivals::indexes::{self, Pattern};
use super::rivals::parts;
use super::snapshots::{fork, layers, save, stream, working_set};
use super::{
    MAX_VCPUS, Row, Settings, Sweep, balloon, cold, density, growth, index, layered_disk, memory, migration, path,
    serial, sweep, traced, trapped,
};
use crate::program::Script;

type Fixed = fn(&Settings, &str, Design) -> Result<Vec<Row>>;
type Rivals = fn(&Settings, &str) -> Result<Vec<Row>>;

/// How a benchmark is run.
#[derive(Clone, Copy)]
pub enum Method {
    /// In this process, with its own vCPU counts, once for each index. It gets its name.
    Fixed(Fixed),
    /// In this process, once: on several designs that take turns, or on none.
    Rivals(Rivals),
    /// Over the vCPU counts of the settings.
    Sweep(Sweep),
    /// By [`metadata_footprint`](super::metadata_footprint), in a fresh process.
    Metadata,
    /// By the monitor, on an idle Linux guest.
    IdleLinux,
    /// By the monitor, on a Linux guest that grows and shrinks.
    BusyLinux,
    /// By the monitor, on a Linux guest with a disk, a network and vsock.
    LinuxWithIo,
    /// By the monitor, on a Linux guest that is restored or forked.
    RestoredLinux,
    /// By the command line, on Linux guests that share a root.
    RootedLinux,
}

/// An entry of the catalogue.
#[derive(Clone, Copy)]
pub struct Benchmark {
    /// What the user calls it.
    pub name: &'static str,
    /// What it does, for the help and the page.
    pub work: &'static str,
    /// How.
    pub method: Method,
}

impl Benchmark {
    /// Whether it is one of the traced curves over the vCPU counts.
    pub fn is_traced_curve(&self) -> bool {
        ["shared-lines", "shared-lines-path"].contains(&self.name)
    }
}

const fn fixed(name: &'static str, work: &'static str, run: Fixed) -> Benchmark {
    Benchmark { name, work, method: Method::Fixed(run) }
}

const fn rivals(name: &'static str, work: &'static str, run: Rivals) -> Benchmark {
    Benchmark { name, work, method: Method::Rivals(run) }
}

const fn swept(name: &'static str, work: &'static str, sweep: Sweep) -> Benchmark {
    Benchmark { name, work, method: Method::Sweep(sweep) }
}

const fn other(name: &'static str, work: &'static str, method: Method) -> Benchmark {
    Benchmark { name, work, method }
}

/// In the order in which they run.
pub const CATALOGUE: &[Benchmark] = &[
    fixed(
        "map-2t",
        "The index alone: two threads map and unmap, each among 1,000 extents of its own",
        |settings, name, design| Ok(vec![index::map(settings, name, design, 2)?.at_least(3.0)]),
    ),
    fixed(
        "alloc-2t",
        "The index alone: two threads each replace one of their 64 allocations of 1 to 16 pages",
        |settings, name, design| Ok(vec![index::alloc(settings, name, design)?.at_least(3.0)]),
    ),
    fixed(
        "query-contended",
        "The index alone: random queries among 100,000 extents, beside a busy writer there",
        |settings, name, design| Ok(vec![index::query(settings, name, design)?.at_least(3.0)]),
    ),
    fixed(
        "query-1t",
        "The index alone: random queries among 100,000 extents, with no writer",
        |settings, name, design| Ok(vec![index::query_alone(settings, name, design)?.at_least(1.0)]),
    ),
    fixed("map-1t", "The index alone: one thread maps and unmaps among 1,000 extents", |settings, name, design| {
        Ok(vec![index::map(settings, name, design, 1)?.at_least(0.6)])
    }),
    fixed(
        "scaling-2t",
        "Alloc, Map and the unmapping of both, on two arenas of one address space",
        |settings, name, design| Ok(vec![sweep::scaling(settings, name, design)?.at_least(0.9)]),
    ),
    fixed(
        "shared-lines-512",
        "The work of scaling-2t on 512 vCPUs: cache lines that move between them",
        |settings, name, design| {
            let mut rows = traced::shared_lines(settings, name, design, MAX_VCPUS)?;
            rows[0] = rows[0].clone().at_most(0.01);
            Ok(rows)
        },
    ),
    fixed(
        "shared-lines-path-512",
        "The same for faults and for balloon and virtio-mem requests, from the queues to the drain",
        |settings, name, design| Ok(vec![path::shared_lines(settings, name, design, MAX_VCPUS)?.at_most(0.05)]),
    ),
    fixed(
        "serial-share",
        "The cores at which the serial part of a fault, an inflate and a plug would saturate: ours, and in -host the host's",
        serial::rows,
    ),
    fixed(
        "first-touch",
        "One thread writes to each page of a fresh 2 GiB in order; zeroing is included",
        memory::first_touch,
    ),
    fixed(
        "trapped-fault",
        "One thread reads scattered pages of a source; in /slow-source 32 do, and each read takes 1 ms",
        trapped::rows,
    ),
    fixed(
        "inflate-ack",
        "A balloon request of 256 random resident pages, until it is acknowledged",
        balloon::inflate_ack,
    ),
    fixed(
        "reclaim-scattered",
        "256 MiB of such requests, until freed; a random quarter stays, or in /alternate every other page",
        balloon::reclaim_scattered,
    ),
    fixed(
        "reclaim-parallel",
        "Two devices each give back such pages of a region of huge pages, until freed",
        balloon::reclaim_parallel,
    ),
    fixed("restore-stream", "One thread reads 1 GiB in order, which the pager fills from a cached file", stream::rows),
    fixed(
        "restore-working-set",
        "A restore, its prefetch, and a touch of a recorded, scattered 128 MiB of 1 GiB; cold, or in /warm cached",
        working_set::rows,
    ),
    fixed("save-sparse", "A full save of 4 GiB with 512 MiB in use, until it is on the disk", save::rows),
    fixed(
        "save-again",
        "An incremental save of 2 GiB after a random 1% has changed, until it is on the disk",
        save::again,
    ),
    fixed("fork-pause", "The pause for a live copy of 2 GiB in use, in huge pages or in /small-pages", fork::rows),
    fixed(
        "fork-ready",
        "A fork of 2 GiB in use, until its clone has read 16 MiB: in pieces of 1 MiB, or in /scattered of a page",
        layers::ready,
    ),
    fixed("fork-again", "A second fork of 2 GiB after a random 1% has changed, until all is copied", layers::again),
    fixed(
        "migrate",
        "A migration over TLS on loopback, until it is done: of 4 GiB with a quarter in use, or /full with all of it",
        migration::whole,
    ),
    fixed(
        "migrate-downtime",
        "The pause in such a migration of 2 GiB in use, with a hot set of 16 MiB",
        migration::downtime,
    ),
    fixed(
        "post-copy-fault",
        "The 99th percentile of a fault on a remote page, during the background copy of 2 GiB",
        migration::fault,
    ),
    rivals(
        "fork-disk",
        "A fork of a layered disk with 2 GiB of data, of which a random 1% has changed, until the clone has it open",
        layered_disk::fork::rows,
    ),
    rivals(
        "disk/layered",
        "4 KiB random and 1 MiB sequential reads and writes, 8 layers deep, through a fake driver; the worst of them",
        layered_disk::io::rows,
    ),
    fixed("evict", "1 GiB that does not compress goes to the cold store", cold::evict),
    fixed("refault", "One thread reads it again in order, or in /scattered a random 64th of its pages", cold::refault),
    fixed(
        "hot-set",
        "Random work on half of a 128 MiB limit, beside a 50 MiB/s scan of four times that",
        cold::hot_set,
    ),
    fixed(
        "density",
        "How many clones of 256 MiB fit into a pool of 1 GiB, if each writes 32 MiB and a tenth are busy at 0.8× their speed",
        density::density,
    ),
    fixed("pool-shift", "Two guests in a pool of 512 MiB take turns at reading 384 MiB of their own", density::shift),
    fixed(
        "wake",
        "From hibernation, until the scattered 64 MiB of 1 GiB that were used last have been read",
        density::wake,
    ),
    other(
        "metadata-1t",
        "The memory that an address space for 256 vCPUs takes, with 1 TiB plugged and untouched",
        Method::Metadata,
    ),
    fixed(
        "growth",
        "Query, map and Alloc from 1,000 to 1,000,000 extents: cache lines touched, and time on 250 of them or on any",
        growth::rows,
    ),
    fixed(
        "shared-lines",
        "Cache lines that move between 2 to 512 vCPUs while they map and unmap",
        |settings, name, design| {
            let counts =
                [2, 8, 32, 128, MAX_VCPUS].into_iter().map(|vcpus| traced::shared_lines(settings, name, design, vcpus));
            Ok(counts.collect::<Result<Vec<_>>>()?.concat())
        },
    ),
    fixed(
        "shared-lines-path",
        "Cache lines that move on the whole path of 2 to 512 vCPUs: queues, faults, the page table and the drain",
        |settings, name, design| {
            [2, 8, 32, 128, MAX_VCPUS]
                .into_iter()
                .map(|vcpus| path::shared_lines(settings, name, design, vcpus))
                .collect()
        },
    ),
    swept("alloc", "Allocate 4 KiB (Kim et al.)", Sweep::new(Script::Alloc, 1024)),
    swept(
        "alloc-fault-modify",
        "Allocate 2 MiB, write to each page, free (Kim et al.)",
        Sweep::new(Script::AllocFaultModify, 32).frees(ByteSize::BLOCK),
    ),
    swept("local", "Allocate 4 KiB, write, free (RadixVM)", Sweep::new(Script::Local, 1024).frees(ByteSize::PAGE)),
    swept(
        "pipeline",
        "Allocate 4 KiB and write; the next vCPU writes and frees (RadixVM)",
        Sweep::new(Script::Pipeline, 512).frees(ByteSize::PAGE),
    ),
    swept(
        "global",
        "Each vCPU maps 64 KiB, all write to all of it, and unmap; counts pages written (RadixVM)",
        Sweep::new(Script::Global, 96).frees(ByteSize::from_pages(16)),
    ),
    swept("map-low", "Map 16 KiB at random in a range of the vCPU's own (CortenMM)", Sweep::new(Script::MapLow, 1024)),
    swept("map-high", "Map 16 KiB at random in a range that all share (CortenMM)", Sweep::new(Script::MapHigh, 1024)),
    swept(
        "map-fault-low",
        "Map 16 KiB and write to it, in a range of the vCPU's own (CortenMM)",
        Sweep::new(Script::MapFaultLow, 256).at_least(1.1),
    ),
    swept(
        "map-fault-high",
        "Map 16 KiB and write to it, in a shared range (CortenMM)",
        Sweep::new(Script::MapFaultHigh, 256).at_least(1.1),
    ),
    swept(
        "unmap-low",
        "Unmap 16 KiB of backed pages, in a range of the vCPU's own (CortenMM)",
        Sweep::new(Script::UnmapLow, 512).frees(ByteSize::from_pages(4)),
    ),
    swept(
        "unmap-high",
        "Unmap 16 KiB of backed pages, in a shared range (CortenMM)",
        Sweep::new(Script::UnmapHigh, 512).frees(ByteSize::from_pages(4)),
    ),
    swept(
        "fault-low",
        "Write to 16 KiB of unbacked pages, in a range of the vCPU's own (CortenMM)",
        Sweep::new(Script::FaultLow, 256).at_least(0.9),
    ),
    swept(
        "fault-high",
        "Write to 16 KiB of unbacked pages, in a shared range (CortenMM)",
        Sweep::new(Script::FaultHigh, 256).at_least(0.9),
    ),
    swept(
        "balloon",
        "Inflate 256 scattered pages, deflate them, and write to them",
        Sweep::new(Script::Balloon, 32).speeds_up(1.3),
    ),
    swept(
        "hotplug",
        "Plug a 2 MiB block, write to each page, and unplug it; 16 blocks take turns",
        Sweep::new(Script::Hotplug, 32).frees(ByteSize::BLOCK).speeds_up(1.3),
    ),
    rivals(
        "index-map",
        "Each index alone: threads map and unmap, each among 1,000 extents of its own",
        |settings, name| indexes::changes(settings, name, 1000, |work| Box::new(work.map())),
    ),
    rivals("index-map-large", "Each index alone: the same with 1 GiB that is not aligned", |settings, name| {
        indexes::changes(settings, name, 1000, |work| Box::new(work.map_far(1 << 18)))
    }),
    rivals("index-resize", "Each index alone: those extents grow and shrink by a page", |settings, name| {
        indexes::changes(settings, name, 1000, |work| Box::new(work.resize()))
    }),
    rivals("index-alloc", "Each index alone: threads replace one of their 64 allocations", |settings, name| {
        indexes::changes(settings, name, 0, |work| Box::new(work.alloc()))
    }),
    rivals("index-query", "Each index alone: random queries among 100,000 extents", indexes::queries),
    rivals("index-query-contended", "Each index alone: the same beside a busy writer there", indexes::contended),
    rivals(
        "index-size",
        "The nodes for 10,000 extents: 32 KiB apart, or in /sparse 2 MiB; of a B-tree only the entries",
        indexes::size,
    ),
    rivals(
        "index-lines",
        "Cache lines that move while each vCPU maps and unmaps in its own section",
        |settings, name| indexes::lines(settings, name, Pattern::Apart),
    ),
    rivals("index-lines-together", "The same while all do so among the same 1,000 extents", |settings, name| {
        indexes::lines(settings, name, Pattern::Together)
    }),
    rivals(
        "index-lines-readers",
        "The same while one does so there, and the others query (RadixVM)",
        |settings, name| indexes::lines(settings, name, Pattern::Readers),
    ),
    rivals("index-choice", "What the choice of an index costs the default one", indexes::choice),
    rivals(
        "arrbench-full",
        "The range lock: threads read or write all 256 slots of an array (Kogan et al.)",
        |settings, name| arrbench::rows(settings, name, Ranges::Full),
    ),
    rivals("arrbench-disjoint", "The range lock: each thread has its own share of the slots", |settings, name| {
        arrbench::rows(settings, name, Ranges::Disjoint)
    }),
    rivals("arrbench-random", "The range lock: threads pick their ranges at random", |settings, name| {
        arrbench::rows(settings, name, Ranges::Random)
    }),
    rivals("refcache", "Refcache: threads take and drop references to one object", parts::refcache),
    rivals("ldu", "LDU: threads insert and remove 256 keys each, and one reads after 4,096 of its updates", parts::ldu),
    rivals("ldu-read-often", "LDU: the same with a read after 4 updates", parts::ldu_read_often),
    other(
        "idle-overhead",
        "The monitor's anonymous memory outside the guest's: Linux, 1 vCPU, 128 MiB, idle",
        Method::IdleLinux,
    ),
    other(
        "idle-resident",
        "What the host backs of that guest's memory, beside kernel paging with 4 KiB pages",
        Method::IdleLinux,
    ),
    other("boot-time", "From the start request to the shell's prompt: Linux, 2 vCPUs, 256 MiB", Method::BusyLinux),
    other(
        "inflate",
        "That guest's balloon takes 128 MiB, mostly between live pages, until it is freed",
        Method::BusyLinux,
    ),
    other(
        "unplug",
        "That guest gives up 256 MiB of hotplug memory that it has used, until it is freed",
        Method::BusyLinux,
    ),
    other(
        "disk",
        "A guest with 1 vCPU writes 48 MiB to a disk, and reads them, through its cache",
        Method::LinuxWithIo,
    ),
    other("net", "It sends and receives 48 MiB over TCP, on a tap", Method::LinuxWithIo),
    other("vsock", "It sends and receives 48 MiB over vsock", Method::LinuxWithIo),
    other(
        "api-latency",
        "The 90th percentile of GET /balloon/statistics during the work of inflate",
        Method::LinuxWithIo,
    ),
    other("disk-latency", "The same for the guest's direct 4 KiB reads meanwhile", Method::LinuxWithIo),
    other(
        "restore-response",
        "From the load request to the shell's first answer: Linux, 1 vCPU, 128 MiB, a cached file",
        Method::RestoredLinux,
    ),
    other(
        "idle-clone",
        "The threads, descriptors and unshared memory of that guest, and of a forked one",
        Method::RestoredLinux,
    ),
    other("image-start", "`run -- true` on a cached root, beside the same on the default guest", Method::RootedLinux),
    other("cp", "`cp` of 100 MiB into a guest and out of it, beside bare vsock", Method::RootedLinux),
    other(
        "image-shared",
        "What the host holds more once ten guests have each read the same 100 MiB of their root",
        Method::RootedLinux,
    ),
];

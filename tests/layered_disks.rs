//! Layered disks against a model in memory, and against QEMU's tools.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bellows_layers::*;
use tempfile::TempDir;

/// Whole sectors, and no whole pages.
const BYTES: u64 = (6 << 20) + 1536;

fn go_on() -> io::Result<()> {
    Ok(())
}

/// A disk, and what it must hold.
struct Model {
    folder: Arc<Local>,
    stack: Stack,
    bytes: Vec<u8>,
}

fn folder(root: &Path, name: &str) -> Arc<Local> {
    fs::create_dir(root.join(name)).map(|()| Local(root.join(name)).into()).unwrap()
}

fn names(folder: &Local) -> Vec<PathBuf> {
    fs::read_dir(&folder.0).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn content(view: &View) -> Vec<u8> {
    let mut bytes = vec![0xee; view.bytes() as usize];
    view.read(0..view.bytes(), &mut &mut bytes[..]).map(|()| bytes).unwrap()
}

fn qemu_img(words: &str, file: &Path) -> std::process::Output {
    bellows_tests::qemu_img().args(words.split(' ')).arg(file).output().unwrap()
}

/// Every layer passes its check, and the whole converts to `bytes`.
#[track_caller]
fn assert_qemu_agrees(folder: &Local, bytes: &[u8]) {
    for layer in names(folder).into_iter().filter(|name| name.extension().unwrap() == "qcow2") {
        let checked = qemu_img("check -f qcow2", &layer);
        assert!(checked.status.success(), "{checked:?}");
    }
    let raw = folder.0.with_extension("converted");
    let converted = qemu_img(&format!("convert -O raw {}", folder.0.join("top.qcow2").display()), &raw);
    assert!(converted.status.success() && fs::read(raw).unwrap() == bytes, "{converted:?}");
}

impl Model {
    /// Half of it is a hole.
    fn new(root: &Path) -> Self {
        let (folder, mut bytes) = (folder(root, "disk"), vec![0; BYTES as usize]);
        fastrand::Rng::with_seed(1).fill(&mut bytes[1 << 20..4 << 20]);
        let file = folder.get(Operation::Create(Name::Unfinished)).unwrap();
        file.set_len(BYTES).and_then(|()| write_sparsely(&file, 0, &bytes)).unwrap();
        View::of_raw(&*folder, file).unwrap().add_top(&*folder).unwrap();
        Self { stack: Stack::open(folder.clone()).unwrap(), folder, bytes }
    }

    fn write(&mut self, start: u64, bytes: &[u8]) {
        self.stack.write(start..start + bytes.len() as u64, &mut &*bytes).unwrap();
        self.bytes[start as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Writes or zeroes whole sectors, anywhere and often at the end.
    fn scribble(&mut self, dice: &mut fastrand::Rng) {
        let start = if dice.u8(..8) == 0 { BYTES - 512 * dice.u64(1..20) } else { 512 * dice.u64(..BYTES / 512) };
        let most = if dice.bool() { 9 } else { 700 };
        let end = (start + 512 * dice.u64(1..most)).min(BYTES);
        if dice.u8(..4) == 0 {
            self.stack.zero(start..end).unwrap();
            self.bytes[start as usize..end as usize].fill(0);
        } else {
            let mut bytes = vec![0; (end - start) as usize];
            dice.fill(&mut bytes);
            self.write(start, &bytes);
        }
    }

    fn seal(&self) -> Arc<View> {
        self.stack.prepare_seal().and_then(NextTop::seal).unwrap()
    }

    fn fork(&self, root: &Path, name: &str) -> Self {
        let folder = folder(root, name);
        self.seal().share(&self.folder.0, &*folder, &go_on).and_then(|view| view.add_top(&*folder)).unwrap();
        Self { stack: Stack::open(folder.clone()).unwrap(), folder, bytes: self.bytes.clone() }
    }

    #[track_caller]
    fn check(&self, dice: &mut fastrand::Rng) {
        let start = 512 * dice.u64(..BYTES / 512);
        for part in [0..BYTES, start..(start + 512 * dice.u64(1..99)).min(BYTES)] {
            let mut found = vec![0xee; (part.end - part.start) as usize];
            self.stack.read(part.clone(), &mut &mut found[..]).unwrap();
            assert!(found == self.bytes[part.start as usize..part.end as usize], "{part:?}");
        }
    }
}

#[test]
fn i12_disks_keep_their_own_bytes_through_forks_merges_and_removals_and_qemu_reads_the_same() {
    let (root, elsewhere) = (TempDir::new().unwrap(), TempDir::new_in("/dev/shm").unwrap());
    let (mut disks, mut dice, mut merges) = (vec![Model::new(root.path())], fastrand::Rng::with_seed(2), 0);
    for round in 0..150 {
        let place = dice.usize(..disks.len());
        (0..dice.u8(..9)).for_each(|_| disks[place].scribble(&mut dice));
        match dice.u8(..10) {
            0 => disks.push(disks[place].fork(elsewhere.path(), &format!("far{round}"))),
            1..=3 => disks.push(disks[place].fork(root.path(), &format!("near{round}"))),
            4 => {
                let disk = &mut disks[place];
                disk.stack.finish().unwrap();
                assert_qemu_agrees(&disk.folder, &disk.bytes);
                disk.stack = Stack::open(disk.folder.clone()).unwrap();
            }
            _ => drop(disks[place].seal()),
        }
        let disk = &disks[place];
        merges += usize::from(disk.stack.sealed().layers().len() > DEEP);
        disk.stack.merge(&go_on).unwrap();
        let layers = disk.stack.sealed().layers().len();
        assert!(layers <= DEEP && names(&disk.folder).len() == layers + 1, "{:?}", names(&disk.folder));
        if disks.len() > 3 {
            disks.remove(dice.usize(..3)).folder.remove().unwrap();
        }
        disks.iter().for_each(|disk| disk.check(&mut dice));
    }
    assert!(merges > 5, "{merges}");
    for disk in disks {
        disk.stack.flush().unwrap();
        assert_qemu_agrees(&disk.folder, &disk.bytes);
    }
}

#[test]
fn a_fork_stores_nothing_twice_and_a_discard_gives_space_back() {
    let root = TempDir::new().unwrap();
    let mut parent = Model::new(root.path());
    parent.write(0, &[1; 1 << 20]);
    let clone = parent.fork(root.path(), "clone");
    let inodes = |disk: &Model| {
        Vec::from_iter(disk.stack.sealed().layers().iter().map(|it| it.file().metadata().unwrap().ino()))
    };
    assert!(inodes(&parent).len() == 2 && inodes(&parent) == inodes(&clone));
    // A seal without a write adds no layer.
    assert_eq!(parent.seal().layers().len(), 2);

    let used = |disk: &Model| {
        disk.stack.flush().and_then(|()| disk.folder.0.join("top.qcow2").metadata()).unwrap().blocks() * 512
    };
    let empty = used(&parent);
    parent.stack.zero(4 << 20..BYTES / PAGE * PAGE).unwrap();
    assert_eq!(used(&parent), empty, "zeros over zeros take no space");
    parent.write(4 << 20, &[2; 2 << 20]);
    assert!(used(&parent) >= empty + (2 << 20));
    parent.stack.zero(0..BYTES).unwrap();
    assert!(used(&parent) <= empty + (32 << 10), "{}", used(&parent));
    clone.check(&mut fastrand::Rng::with_seed(0));
}

/// Keeps a copy of its folder from before each step, as a kill there would leave it.
struct Photographed {
    folder: Arc<Local>,
    count: AtomicUsize,
}

impl Photographed {
    fn photograph(&self) {
        let copy = self.folder.0.with_extension(self.count.fetch_add(1, SeqCst).to_string());
        assert!(Command::new("cp").arg("-r").arg(&self.folder.0).arg(copy).status().unwrap().success());
    }
}

impl Folder for Photographed {
    fn path(&self) -> PathBuf {
        self.folder.path()
    }

    fn perform(&self, operation: Operation) -> io::Result<Option<File>> {
        if !matches!(operation, Operation::Open(_)) {
            self.photograph();
        }
        self.folder.perform(operation)
    }

    fn has_prompt_times(&self, _: &File) -> bool {
        true
    }
}

#[test]
fn i13_a_kill_at_any_step_of_an_opening_a_seal_or_a_merge_keeps_what_was_flushed() {
    let (root, mut dice) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(3));
    let mut disk = Model::new(root.path());
    while disk.stack.sealed().layers().len() < DEEP {
        disk.write(PAGE * dice.u64(..1000), &[7; PAGE as usize]);
        disk.seal();
    }
    disk.write(512, &[8; 512]);
    disk.stack.flush().unwrap();
    let watched = Arc::new(Photographed { folder: disk.folder.clone(), count: 0.into() });
    disk.stack = Stack::open(watched.clone()).unwrap();
    // It changes no byte, and so every picture must show the same.
    let same = disk.bytes[1 << 20..2 << 20].to_vec();
    disk.write(1 << 20, &same);
    disk.seal();
    disk.stack.merge(&go_on).unwrap();
    watched.photograph();

    assert!(watched.count.load(SeqCst) > 15);
    for picture in
        (0..watched.count.load(SeqCst)).map(|step| Arc::new(Local(disk.folder.0.with_extension(step.to_string()))))
    {
        assert!(content(&View::open(&*picture).unwrap()) == disk.bytes, "{:?}", picture.0);
        let stack = Stack::open(picture.clone()).unwrap();
        assert!(content(&stack.sealed()) == disk.bytes && names(&picture).len() == stack.sealed().layers().len() + 1);
        assert_qemu_agrees(&picture, &disk.bytes);
    }
}

#[test]
fn i12_a_layer_that_leads_out_of_its_folder_or_is_damaged_is_refused() {
    let root = TempDir::new().unwrap();
    let mut disk = Model::new(root.path());
    disk.write(0, &[1; 1 << 16]);
    let sealed = disk.seal();
    let [base, upper] = [0, 1].map(|place| sealed.layers()[place].name().to_string());
    let outside = disk.folder.0.join(&base).display().to_string();
    let qemu =
        |words: String| move |at: &Path| assert!(qemu_img(&words, &at.join("top.qcow2")).status.success(), "{words}");
    let rebase = |to: &str, format: &str| qemu(format!("rebase -u -f qcow2 -F {format} -b {to}"));
    let cut = |at: &Path, name: &str, by: u64| {
        let file = File::options().write(true).open(at.join(name)).unwrap();
        file.set_len(file.metadata().unwrap().len() - by).unwrap()
    };
    type Damage<'a> = &'a dyn Fn(&Path);
    let damages: [(Damage<'_>, &str); 11] = [
        (&rebase(&outside, "raw"), "no layer in its folder"),
        (&rebase(&format!("../disk/{base}"), "raw"), "no layer in its folder"),
        (&rebase(&base, "qcow2"), "no layer in its folder"),
        (&rebase("top.qcow2", "qcow2"), "no layer in its folder"),
        (
            &qemu(format!("create -f qcow2 -o size={BYTES},data_file={}", root.path().join("data").display())),
            "another file",
        ),
        (&|at| fs::copy(at.join("top.qcow2"), at.join(&upper)).map(drop).unwrap(), "a circle"),
        (
            &|at| fs::remove_file(at.join(&base)).and_then(|()| symlink(&outside, at.join(&base))).unwrap(),
            "symbolic link",
        ),
        (&|at| fs::remove_file(at.join(&upper)).unwrap(), "is missing"),
        (&|at| cut(at, &upper, 1), "truncated"),
        (&|at| cut(at, &base, 512), "truncated"),
        (&|at| fs::write(at.join(&upper), [9; 8192]).unwrap(), &upper),
    ];
    for (number, (damage, cause)) in damages.into_iter().enumerate() {
        let copy = folder(root.path(), &number.to_string());
        for name in names(&disk.folder) {
            fs::write(copy.0.join(name.file_name().unwrap()), fs::read(&name).unwrap()).unwrap();
        }
        damage(&copy.0);
        let before = names(&copy);
        let refusal = Stack::open(copy.clone()).err().expect(cause).to_string();
        assert!(refusal.contains(cause) && names(&copy) == before, "{number}: {refusal}");
    }
}

#[test]
fn i9_no_flipped_byte_in_a_layers_tables_makes_its_reader_panic() {
    let (root, mut dice) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(4));
    let mut disk = Model::new(root.path());
    disk.write(0, &[1; 8192]);
    disk.stack.finish().unwrap();
    let top = File::options().read(true).write(true).open(disk.folder.0.join("top.qcow2")).unwrap();
    let (whole, mut refusals) = (fs::read(disk.folder.0.join("top.qcow2")).unwrap(), 0);
    for offset in (0..whole.len()).filter(|offset| *offset < 256 || offset % 4096 < 32) {
        top.write_all_at(&[whole[offset] ^ dice.u8(1..)], offset as u64).unwrap();
        match View::open(&*disk.folder) {
            Ok(view) => drop(content(&view)),
            Err(_) => refusals += 1,
        }
        top.write_all_at(&whole[offset..=offset], offset as u64).unwrap();
    }
    assert!(refusals > 50, "{refusals}");
}

#[test]
fn i12_what_another_process_writes_to_a_layer_never_reaches_the_guest() {
    let root = TempDir::new().unwrap();
    let mut disk = Model::new(root.path());
    disk.write(0, &[1; 4096]);
    disk.stack.flush().unwrap();
    let base = disk.stack.sealed().layers()[0].name();
    for (name, start) in [(base, 1 << 20), (Name::Top, 0)] {
        let read = || disk.stack.read(start..start + 512, &mut &mut [0; 512][..]);
        let path = disk.folder.0.join(name.to_string());
        read().and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(0o600))).unwrap();
        // Some kernels give two writes within a tick the same time.
        let (file, before) =
            (File::options().write(true).open(&path).unwrap(), path.metadata().unwrap().modified().unwrap());
        while path.metadata().unwrap().modified().unwrap() == before {
            file.write_all_at(b"foreign", 1 << 20).unwrap();
        }
        assert!(read().unwrap_err().to_string().contains("another process has changed its layer"));
    }
    assert!(disk.stack.flush().is_err() && disk.stack.write(0..512, &mut &[0; 512][..]).is_err());
}

//! Makes a root from a folder of the host.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bellows_confine::process::Progress;
use rustix::fs::{AtFlags, CWD, StatxFlags, lgetxattr, llistxattr, major, minor, statx};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::cache::{Cache, Source};
use super::erofs::Writer;
use super::limits::Budget;
use super::stamp::{Stamp, Stamper};
use super::tree::{Attributes, Device, Kind, Name, NodeId, Time, Tree};
use super::{Process, Root};

const ATTEMPTS: usize = 3;

pub fn root(cache: &Cache, path: &Path) -> Result<Root> {
    find_or_build(cache, path).with_context(|| format!("cannot make a root from {path:?}"))
}

fn find_or_build(cache: &Cache, path: &Path) -> Result<Root> {
    let path = path.canonicalize()?;
    ensure!(path.is_dir(), "it is not a folder");
    let name = path.to_string_lossy();
    if let Some(known) = cache.named(&name)
        && known.source.stamp == Listing::of(&path, cache)?.stamp.text
    {
        return Ok(cache.root(known));
    }
    let work = cache.begin(&name)?;
    let mut listing = Listing::of(&path, cache)?;
    for _ in 0..ATTEMPTS {
        let id = &listing.stamp.text;
        let source = Source { name: name.to_string(), stamp: id.clone() };
        if let Some(root) = cache.share(&source, id)? {
            return Ok(root);
        }
        listing.stamp.settle();
        let built = listing.write(work.file(), &Progress::new(&format!("making a root from {path:?}")));
        let after = Listing::of(&path, cache)?;
        if after.stamp.text == *id {
            return built.and_then(|()| cache.publish(work, source, id, Process::default()));
        }
        listing = after;
    }
    bail!("it keeps changing while it is read")
}

struct Entry {
    path: PathBuf,
    /// Its directory's place in the listing.
    parent: usize,
    /// A mount point and the cache have none, and become empty directories.
    about: Option<Metadata>,
}

struct Listing {
    /// Breadth first, and sorted within each directory.
    entries: Vec<Entry>,
    bytes: u64,
    stamp: Stamp,
}

/// Device numbers would miss a bind mount, and take a subvolume for a mount. They serve where Linux tells no more.
fn mount_of(path: &Path, about: &Metadata) -> u64 {
    let found = statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT, StatxFlags::MNT_ID).ok();
    found.filter(|it| it.stx_mask & StatxFlags::MNT_ID.bits() != 0).map_or(about.dev(), |it| it.stx_mnt_id)
}

fn sorted_paths(directory: &Path, budget: &mut Budget) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        budget.add_entry()?;
        budget.add_metadata(path.as_os_str().len())?;
        paths.push(path);
    }
    paths.sort_by(|left, right| left.as_os_str().cmp(right.as_os_str()));
    Ok(paths)
}

impl Listing {
    fn of(top: &Path, cache: &Cache) -> Result<Self> {
        let about = top.metadata()?;
        let (mount, own) = (mount_of(top, &about), cache.own_folders());
        ensure!(!own.iter().any(|folder| folder == top), "it is the cache");
        let (mut budget, mut stamper) = (Budget::default(), Stamper::new());
        stamper.add_file(&about);
        let mut entries = vec![Entry { path: top.into(), parent: 0, about: Some(about) }];
        let mut parent = 0;
        while let Some(entry) = entries.get(parent) {
            let paths = match &entry.about {
                Some(about) if about.is_dir() => sorted_paths(&entry.path, &mut budget),
                _ => Ok(Vec::new()),
            };
            for path in paths.with_context(|| format!("cannot list {:?}", entry.path))? {
                let about = match path.symlink_metadata() {
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                    found => found.with_context(|| format!("cannot look at {path:?}"))?,
                };
                let is_foreign = about.is_dir() && (own.contains(&path) || mount_of(&path, &about) != mount);
                let about = Some(about).filter(|_| !is_foreign);
                stamper.add_bytes(path.as_os_str().as_bytes());
                about.iter().for_each(|about| stamper.add_file(about));
                entries.push(Entry { path, parent, about });
            }
            parent += 1;
        }
        let mut files = HashMap::new();
        for about in entries.iter().filter_map(|entry| entry.about.as_ref()).filter(|about| about.is_file()) {
            if files.insert((about.dev(), about.ino()), about.len()).is_none() {
                budget.add_bytes(about.len())?;
            }
        }
        Ok(Self { entries, bytes: files.values().sum(), stamp: stamper.finish() })
    }

    fn write(&self, image: &File, progress: &Progress) -> Result<()> {
        let (mut tree, mut writer) = (Tree::new(), Writer::new(image)?);
        let (top, rest) = self.entries.split_first().expect("the folder itself is listed");
        tree.set_attributes(NodeId::ROOT, top.attributes()?)?;
        let mut nodes = vec![Some(NodeId::ROOT)];
        let mut linked = HashMap::new();
        let mut done = 0;
        for entry in rest {
            let shared = entry.about.as_ref().filter(|about| !about.is_dir() && about.nlink() > 1);
            let identity = shared.map(|about| (about.dev(), about.ino()));
            let node = match linked.get(&identity) {
                Some(&node) => node,
                None => {
                    done += entry.about.as_ref().filter(|about| about.is_file()).map_or(0, Metadata::len);
                    entry.add(&mut tree, &mut writer).with_context(|| format!("cannot take in {:?}", entry.path))?
                }
            };
            if identity.is_some() {
                linked.insert(identity, node);
            }
            if let (Some(parent), Some(name), Some(node)) = (nodes[entry.parent], entry.path.file_name(), node) {
                tree.link(parent, name.as_bytes(), node)?;
            }
            nodes.push(node);
            progress.set(done as f64 / self.bytes.max(1) as f64);
        }
        writer.finish(tree)
    }
}

impl Entry {
    /// A socket means nothing without its listener, and gets no node.
    fn add(&self, tree: &mut Tree, writer: &mut Writer) -> Result<Option<NodeId>> {
        let device = |about: &Metadata| Device { major: major(about.rdev()), minor: minor(about.rdev()) };
        let kind = match &self.about {
            Some(about) if about.is_file() => {
                // It may have become a link or a FIFO since.
                let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
                let mut file = File::options().read(true).custom_flags(flags).open(&self.path)?;
                Kind::File(writer.append(&mut file, about.len())?)
            }
            Some(about) if about.is_symlink() => Kind::Symlink(self.path.read_link()?.as_os_str().as_bytes().into()),
            Some(about) if about.file_type().is_char_device() => Kind::Character(device(about)),
            Some(about) if about.file_type().is_block_device() => Kind::Block(device(about)),
            Some(about) if about.file_type().is_fifo() => Kind::Fifo,
            Some(about) if about.file_type().is_socket() => return Ok(None),
            _ => Kind::directory(),
        };
        tree.add(kind, self.attributes()?).map(Some)
    }

    fn attributes(&self) -> Result<Attributes> {
        let Some(about) = &self.about else { return Ok(Attributes::implied()) };
        let in_guest = |id: u32, own: u32| if id == own { 0 } else { id };
        Ok(Attributes {
            mode: about.mode() as u16 & 0o7777,
            uid: in_guest(about.uid(), geteuid().as_raw()),
            gid: in_guest(about.gid(), getegid().as_raw()),
            modified: Time { seconds: about.mtime(), nanoseconds: about.mtime_nsec() as u32 },
            xattrs: xattrs(&self.path).context("cannot read its extended attributes")?,
        })
    }
}

/// Without the label of the host's own security policy.
fn xattrs(path: &Path) -> rustix::io::Result<BTreeMap<Name, Box<[u8]>>> {
    // The most that Linux allows for the list, and for a value.
    let mut buffer = [MaybeUninit::uninit(); 64 << 10];
    let names = match llistxattr(path, &mut buffer) {
        Err(Errno::NOTSUP) => Vec::new(),
        listed => listed?.0.to_vec(),
    };
    let wanted = names.split(|&byte| byte == 0).filter(|&name| !name.is_empty() && name != b"security.selinux");
    wanted.map(|name| Ok((name.into(), Box::from(&*lgetxattr(path, name, &mut buffer)?.0)))).collect()
}

//! Changes the tree as a layer's entries say. Paths are followed in the tree alone, as if it were all that exists.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use crate::roots::limits;
use crate::roots::tree::{Attributes, Kind, Name, NodeId, Tree};

/// From the root, and without `.` or `..`.
pub struct Path<'e>(Vec<&'e [u8]>);

fn split(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|&name| !name.is_empty() && name != b".")
}

impl<'e> Path<'e> {
    pub fn new(path: &'e [u8]) -> Result<Self> {
        ensure!(path.len() <= limits::PATH, "its path is longer than the limit of {} bytes", limits::PATH);
        let mut names = Vec::new();
        for name in split(path) {
            match name {
                b".." => _ = names.pop().context("it leads outside the root")?,
                _ => names.push(name),
            }
        }
        Ok(Self(names))
    }

    pub fn names(&self) -> &[&'e [u8]] {
        &self.0
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    /// Missing directories are made, and the way becomes part of this layer.
    Put,
    Find,
    /// A link that this layer has made does not lead to what lower ones hold.
    Hide,
}

pub struct Stack {
    pub tree: Tree,
    /// By directory, the names that this layer has put or passed through. Its whiteouts spare them, in any order.
    own: HashMap<NodeId, HashSet<Name>>,
    /// Directories that hold nothing of lower layers any more.
    cleared: HashSet<NodeId>,
}

impl Stack {
    pub fn new(tree: Tree) -> Self {
        Self { tree, own: HashMap::new(), cleared: HashSet::new() }
    }

    pub fn begin_layer(&mut self) {
        self.own = HashMap::new();
        self.cleared = HashSet::new();
    }

    fn child(&self, directory: NodeId, name: &[u8]) -> Option<NodeId> {
        self.tree.children(directory)?.get(name).copied()
    }

    fn is_own(&self, directory: NodeId, name: &[u8]) -> bool {
        self.own.get(&directory).is_some_and(|names| names.contains(name))
    }

    fn claim(&mut self, directory: NodeId, name: &[u8]) {
        if !self.is_own(directory, name) {
            self.own.entry(directory).or_default().insert(name.into());
        }
    }

    fn link(&mut self, directory: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        self.tree.link(directory, name, node).map(|()| self.claim(directory, name))
    }

    /// The directory that `names` lead to.
    fn walk(&mut self, names: &[&[u8]], purpose: Purpose) -> Result<Option<NodeId>> {
        let mut ahead = Vec::from_iter(names.iter().rev().map(|&name| Name::from(name)));
        let (mut here, mut above) = (NodeId::ROOT, Vec::new());
        let mut symlinks = 0;
        self.tree.budget.add_lookups(names.len())?;
        while let Some(name) = ahead.pop() {
            if *name == *b".." {
                here = above.pop().unwrap_or(NodeId::ROOT);
                continue;
            }
            let next = match self.child(here, &name) {
                Some(next) => next,
                None if purpose == Purpose::Put => {
                    let made = self.tree.add(Kind::directory(), Attributes::implied())?;
                    self.link(here, &name, made).map(|()| made)?
                }
                None => return Ok(None),
            };
            match &self.tree[next].kind {
                Kind::Directory(_) => {
                    if purpose == Purpose::Put {
                        self.claim(here, &name);
                    }
                    above.push(std::mem::replace(&mut here, next));
                }
                Kind::Symlink(_) if purpose == Purpose::Hide && self.is_own(here, &name) => return Ok(None),
                Kind::Symlink(target) => {
                    symlinks += 1;
                    ensure!(symlinks <= limits::SYMLINKS, "its path passes the limit on symbolic links");
                    let lookups = target.split(|&byte| byte == b'/').count();
                    ahead.extend(split(target).rev().map(Name::from));
                    if target.starts_with(b"/") {
                        here = NodeId::ROOT;
                        above.clear();
                    }
                    self.tree.budget.add_lookups(lookups)?;
                }
                _ if purpose == Purpose::Put => bail!("{:?} is not a directory", String::from_utf8_lossy(&name)),
                _ => return Ok(None),
            }
        }
        Ok(Some(here))
    }

    fn place<'e>(&mut self, path: &Path<'e>) -> Result<(NodeId, &'e [u8])> {
        let (name, parents) = path.0.split_last().context("the root cannot be replaced")?;
        Ok((self.walk(parents, Purpose::Put)?.expect("what was missing has been made"), name))
    }

    pub fn put(&mut self, path: &Path, kind: Kind, attributes: Attributes) -> Result<()> {
        let (directory, name) = self.place(path)?;
        let node = self.tree.add(kind, attributes)?;
        self.link(directory, name, node)
    }

    /// One that is there already keeps its content.
    pub fn put_directory(&mut self, path: &Path, attributes: Attributes) -> Result<()> {
        if path.0.is_empty() {
            return self.tree.set_attributes(NodeId::ROOT, attributes);
        }
        let (directory, name) = self.place(path)?;
        match self.child(directory, name).filter(|&node| self.tree.children(node).is_some()) {
            Some(node) => self.tree.set_attributes(node, attributes).map(|()| self.claim(directory, name)),
            None => self.put(path, Kind::directory(), attributes),
        }
    }

    pub fn put_link(&mut self, path: &Path, target: &Path) -> Result<()> {
        let (last, parents) = target.0.split_last().context("it is a hard link to the root")?;
        let node = self.walk(parents, Purpose::Find)?.and_then(|directory| self.child(directory, last));
        let node = node.context("it is a hard link to a file that the image does not have")?;
        ensure!(self.tree.children(node).is_none(), "it is a hard link to a directory");
        let (directory, name) = self.place(path)?;
        self.link(directory, name, node)
    }

    pub fn white_out(&mut self, parents: &[&[u8]], name: &[u8]) -> Result<()> {
        let Some(directory) = self.walk(parents, Purpose::Hide)? else { return Ok(()) };
        match self.child(directory, name) {
            Some(node) if self.is_own(directory, name) => self.clear(node),
            _ => _ = self.tree.children_mut(directory).remove(name),
        }
        Ok(())
    }

    pub fn make_opaque(&mut self, parents: &[&[u8]]) -> Result<()> {
        if let Some(directory) = self.walk(parents, Purpose::Hide)? {
            self.clear(directory);
        }
        Ok(())
    }

    /// Removes all that lower layers have put below `top`.
    fn clear(&mut self, top: NodeId) {
        let mut ahead = vec![top];
        while let Some(node) = ahead.pop() {
            if self.tree.children(node).is_some() && self.cleared.insert(node) {
                let (children, own) = (self.tree.children_mut(node), self.own.get(&node));
                children.retain(|name, _| own.is_some_and(|names| names.contains(name)));
                ahead.extend(children.values());
            }
        }
    }
}

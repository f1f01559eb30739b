//! A file system's names and attributes, in memory.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use anyhow::{Result, ensure};

use super::limits::{self, Budget};

pub type Name = Box<[u8]>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NodeId(u32);

impl NodeId {
    pub const ROOT: Self = Self(0);
}

#[derive(Clone, Copy, Default)]
pub struct Time {
    pub seconds: i64,
    pub nanoseconds: u32,
}

#[derive(Default)]
pub struct Attributes {
    /// Without the file's type.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub modified: Time,
    pub xattrs: BTreeMap<Name, Box<[u8]>>,
}

impl Attributes {
    /// Of a directory that nothing describes.
    pub fn implied() -> Self {
        Self { mode: 0o755, ..Self::default() }
    }

    fn charge(&self, budget: &mut Budget) -> Result<()> {
        // What one costs in memory beside its text, which is more than it costs in the image.
        const OVERHEAD: usize = 64;
        let bytes = self.xattrs.iter().map(|(name, value)| OVERHEAD + name.len() + value.len()).sum();
        ensure!(bytes <= limits::XATTRS, "its extended attributes exceed the limit of {} KiB", limits::XATTRS >> 10);
        self.xattrs.keys().try_for_each(|name| check_name(name))?;
        budget.add_metadata(bytes)
    }
}

/// Where a file's data lies in the image.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub block: u32,
    pub bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

pub enum Kind {
    File(Extent),
    Directory(BTreeMap<Name, NodeId>),
    Symlink(Box<[u8]>),
    Character(Device),
    Block(Device),
    Fifo,
}

impl Kind {
    pub fn directory() -> Self {
        Self::Directory(BTreeMap::new())
    }
}

pub struct Node {
    pub kind: Kind,
    pub attributes: Attributes,
}

/// A node that has lost its last name stays here, out of reach.
pub struct Tree {
    nodes: Vec<Node>,
    pub budget: Budget,
}

fn check_name(name: &[u8]) -> Result<()> {
    ensure!(name.len() <= limits::NAME, "a name is longer than the limit of {} bytes", limits::NAME);
    ensure!(!name.contains(&0), "a name holds a zero byte");
    Ok(())
}

impl Tree {
    pub fn new() -> Self {
        let root = Node { kind: Kind::directory(), attributes: Attributes::implied() };
        Self { nodes: vec![root], budget: Budget::default() }
    }

    /// Makes a node that has no name yet.
    pub fn add(&mut self, kind: Kind, attributes: Attributes) -> Result<NodeId> {
        attributes.charge(&mut self.budget)?;
        match &kind {
            Kind::Symlink(target) => {
                ensure!(!target.is_empty() && !target.contains(&0), "its target is no path");
                ensure!(target.len() <= limits::PATH, "its target is longer than the limit of {} bytes", limits::PATH);
                self.budget.add_metadata(target.len())?;
            }
            Kind::Character(device) | Kind::Block(device) => {
                ensure!(device.major < 1 << 12 && device.minor < 1 << 20, "its device number is too large for Linux");
            }
            _ => {}
        }
        self.nodes.push(Node { kind, attributes });
        Ok(NodeId(self.nodes.len() as u32 - 1))
    }

    pub fn set_attributes(&mut self, node: NodeId, attributes: Attributes) -> Result<()> {
        attributes.charge(&mut self.budget)?;
        self[node].attributes = attributes;
        Ok(())
    }

    /// Takes the place of whatever had that name.
    pub fn link(&mut self, directory: NodeId, name: &[u8], node: NodeId) -> Result<()> {
        check_name(name)?;
        self.budget.add_entry()?;
        self.budget.add_metadata(name.len())?;
        self.children_mut(directory).insert(name.into(), node);
        Ok(())
    }

    pub fn children(&self, node: NodeId) -> Option<&BTreeMap<Name, NodeId>> {
        match &self[node].kind {
            Kind::Directory(children) => Some(children),
            _ => None,
        }
    }

    pub fn children_mut(&mut self, directory: NodeId) -> &mut BTreeMap<Name, NodeId> {
        let Kind::Directory(children) = &mut self[directory].kind else { panic!("only a directory has children") };
        children
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }
}

impl IndexMut<NodeId> for Tree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }
}

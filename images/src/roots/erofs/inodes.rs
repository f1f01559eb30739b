//! Gives each node that has a name its place among the inodes, and writes them.

use std::collections::HashMap;
use std::io::{self, Write};

use super::blocks;
use super::format::{self, BLOCK, Content, Dirent, INODE, NID_UNIT, ROOT_OFFSET};
use crate::roots::tree::{Device, Kind, NodeId, Tree};

struct Inode {
    node: NodeId,
    parent: NodeId,
    links: u32,
    offset: usize,
    is_inline: bool,
}

pub struct Inodes {
    /// Breadth first, so that those of one directory lie together.
    list: Vec<Inode>,
    positions: HashMap<NodeId, usize>,
    bytes: usize,
}

/// Leaves out the device that an overlay would take for a whiteout.
fn children(tree: &Tree, node: NodeId) -> impl Iterator<Item = (&[u8], NodeId)> {
    let all = tree.children(node).into_iter().flatten().map(|(name, &child)| (&**name, child));
    all.filter(|&(_, child)| !matches!(tree[child].kind, Kind::Character(Device { major: 0, minor: 0 })))
}

impl Inodes {
    pub fn of(tree: &Tree) -> Self {
        let mut inodes = Self { list: Vec::new(), positions: HashMap::new(), bytes: ROOT_OFFSET };
        inodes.count_link(NodeId::ROOT, NodeId::ROOT);
        let mut next = 0;
        while let Some(&Inode { node, .. }) = inodes.list.get(next) {
            // A directory is also named by its own `.`, and by the `..` of each one in it.
            inodes.list[next].links += u32::from(tree.children(node).is_some());
            for (_, child) in children(tree, node) {
                inodes.count_link(child, node);
                inodes.list[next].links += u32::from(tree.children(child).is_some());
            }
            inodes.place(tree, next);
            next += 1;
        }
        inodes
    }

    fn count_link(&mut self, node: NodeId, parent: NodeId) {
        let position = *self.positions.entry(node).or_insert_with(|| {
            self.list.push(Inode { node, parent, links: 0, offset: 0, is_inline: false });
            self.list.len() - 1
        });
        self.list[position].links += 1;
    }

    fn place(&mut self, tree: &Tree, position: usize) {
        let head = INODE + format::xattrs(&tree[self.list[position].node].attributes).len();
        let body = self.body(tree, &self.list[position]).len();
        let is_inline = body > 0 && head + body <= BLOCK;
        let length = if is_inline { head + body } else { head };
        let fits = self.bytes % BLOCK + length <= BLOCK;
        let offset = if fits { self.bytes } else { self.bytes.next_multiple_of(BLOCK) };
        self.list[position] = Inode { offset, is_inline, ..self.list[position] };
        self.bytes = (offset + length).next_multiple_of(NID_UNIT);
    }

    /// The content of a directory or a link. Its length is right even before all inodes have their places.
    fn body(&self, tree: &Tree, inode: &Inode) -> Vec<u8> {
        match &tree[inode.node].kind {
            Kind::Symlink(target) => target.to_vec(),
            Kind::Directory(_) => {
                let dots = [(&b"."[..], inode.node), (b"..", inode.parent)];
                let entries = children(tree, inode.node).chain(dots).map(|(name, node)| {
                    let nid = (self.list[self.positions[&node]].offset / NID_UNIT) as u64;
                    Dirent { name, nid, kind: &tree[node].kind }
                });
                format::directory(entries.collect())
            }
            _ => Vec::new(),
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.list.iter().map(|inode| inode.node)
    }

    /// `output` stands at `first_block`. Returns the first block that stays unused.
    pub fn write(&self, tree: &Tree, first_block: u32, output: &mut impl Write) -> io::Result<u32> {
        let mut next_block = first_block + blocks(self.bytes as u64);
        let mut written = 0;
        let mut put = |offset: usize, bytes: &[u8]| {
            output.write_all(&[0; BLOCK][..offset - written])?;
            written = offset + bytes.len();
            output.write_all(bytes)
        };
        let mut apart = Vec::new();
        for (number, inode) in (1..).zip(&self.list) {
            let (node, body) = (&tree[inode.node], self.body(tree, inode));
            let bytes = body.len() as u64;
            let content = match node.kind {
                Kind::File(extent) if extent.bytes > 0 => Content::Blocks { first: extent.block, bytes: extent.bytes },
                Kind::File(_) | Kind::Fifo => Content::None,
                Kind::Character(device) | Kind::Block(device) => Content::Device(device),
                _ if inode.is_inline => Content::Inline { bytes },
                _ => {
                    let first = next_block;
                    apart.push((first, inode));
                    next_block += blocks(bytes);
                    Content::Blocks { first, bytes }
                }
            };
            let head = format::inode(&node.kind, &node.attributes, number, inode.links, content);
            put(inode.offset, &if inode.is_inline { [head, body].concat() } else { head })?;
        }
        for (block, inode) in apart {
            put((block - first_block) as usize * BLOCK, &self.body(tree, inode))?;
        }
        Ok(next_block)
    }
}

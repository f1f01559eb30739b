//! Which NUMA node of the host each page and each shard belongs to.

use std::fs::File;

use super::{Backing, Backings};
use crate::addr::BlockId;
use crate::error::host_call;
use crate::host::{Mapping, Span};
use crate::memory_file::FileLayout;
use crate::{Config, Error, Gfn, HostNode, PageRange};

pub(super) struct Placement {
    /// Ascending and disjoint.
    homes: Box<[(PageRange, HostNode)]>,
    /// The shards are dealt to these in turn.
    nodes: Box<[HostNode]>,
}

impl Placement {
    pub(super) fn new(config: &Config) -> Self {
        let (parts, mut homes) = (config.private_parts(), Vec::new());
        for binding in &config.bindings {
            let parts = parts.iter().take(binding.arenas.end).skip(binding.arenas.start).copied();
            let of_the_pool = parts.reduce(|first, last| PageRange::raw(first.start, last.end));
            homes.extend(binding.ranges.iter().copied().chain(of_the_pool).map(|range| (range, binding.node)));
        }
        homes.sort_by_key(|(range, _)| range.start);
        Self { homes: homes.into(), nodes: config.host_nodes().into() }
    }

    #[inline]
    fn node_of(&self, page: Gfn) -> Option<HostNode> {
        let (range, node) = self.homes.get(self.homes.partition_point(|(range, _)| range.end <= page.0))?;
        range.contains(page).then_some(*node)
    }

    /// That of the stripe with this `number` in the whole space, which starts with `first`.
    pub(super) fn shard(&self, number: usize, first: Gfn, shards: usize) -> usize {
        let place = self.node_of(first).and_then(|node| self.nodes.binary_search(&node).ok());
        // Kernel paging and a handler have one userfaultfd, however many nodes there are.
        match place.filter(|_| shards >= self.nodes.len()) {
            Some(place) => place + number % (shards - place).div_ceil(self.nodes.len()) * self.nodes.len(),
            None => number % shards,
        }
    }

    /// For a mapping that is new. `span` gives its memory behind each part of `pages`.
    fn bind<'m>(&self, pages: PageRange, span: impl Fn(PageRange) -> Span<'m>) -> Result<(), Error> {
        let mut parts = self.homes.iter().filter_map(|(range, node)| Some((range.intersect(pages)?, *node)));
        parts.try_for_each(|(part, node)| span(part).bind(node).map_err(host_call("choose the NUMA node of", part)))
    }
}

impl Backing {
    /// No block lies on two.
    #[inline]
    pub(crate) fn node_of(&self, block: BlockId) -> Option<HostNode> {
        self.shared.placement.node_of(block.range().first())
    }

    /// A new host mapping has no policy, so this follows each.
    pub(super) fn bind(&self, pages: PageRange) -> Result<(), Error> {
        self.shared.placement.bind(pages, |part| self.span(part))
    }
}

impl Backings {
    /// For an empty memfd that is laid out as a memory file. The policy stays with the file.
    pub(crate) fn bind_file(&self, file: &File, layout: &FileLayout) -> Result<(), Error> {
        let placement = &self.shared.placement;
        if placement.homes.is_empty() {
            return Ok(());
        }
        let view = Mapping::shared(file, layout.size().bytes() as usize).map_err(Error::Output)?;
        let span =
            |part: PageRange| view.all().part(layout.offset(part.first()) as usize, part.size().bytes() as usize);
        self.iter().try_for_each(|backing| placement.bind(backing.range(), span))
    }

    pub(crate) fn node_of(&self, block: BlockId) -> Option<HostNode> {
        self.of_block(block).node_of(block)
    }

    pub(crate) fn node_of_shard(&self, shard: usize) -> Option<HostNode> {
        let nodes = &self.shared.placement.nodes;
        shard.checked_rem(nodes.len()).map(|place| nodes[place])
    }
}

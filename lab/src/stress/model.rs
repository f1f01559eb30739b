//! What the players believe at one moment, and holding a restored copy against that.

use std::sync::Arc;

use guest_mm::{AddressSpace, Extent, Manifest, PageRange, PageSet};

use super::Failure;
use crate::program::{self, Order, Span};
use crate::vcpus::native::{Direct, range};

#[derive(Default)]
pub(super) struct Model {
    plugged: PageSet,
    protected: PageSet,
    ballooned: PageSet,
    /// Each with the stamp of its pattern.
    contents: Vec<(Span, u64)>,
}

fn compare(state: &str, believed: &PageSet, found: &PageSet) -> Result<(), Failure> {
    if believed == found {
        return Ok(());
    }
    let mut pages = believed.ranges().chain(found.ranges()).flat_map(PageRange::iter);
    let page = pages.find(|&page| believed.contains(page) != found.contains(page)).expect("the sets differ");
    let (is, should) = if found.contains(page) { ("is", "should not be") } else { ("is not", "should be") };
    Err(Failure::new(Some(page.gpa()), format!("the page at {} {is} {state}, and {should}", page.gpa())))
}

impl Model {
    pub(super) fn plugged(&mut self, span: Span, protected: bool) {
        self.plugged.insert(range(span));
        if protected {
            self.protected.insert(range(span));
        }
    }

    pub(super) fn ballooned(&mut self, span: Span) {
        self.ballooned.insert(range(span));
    }

    pub(super) fn holds(&mut self, span: Span, stamp: u64) {
        self.contents.push((span, stamp));
    }

    pub(super) fn forget_protection(&mut self) {
        self.protected = PageSet::default();
    }

    /// The map comes first, since a touch of a page that it lacks would raise a signal.
    pub(super) fn check(&self, copy: &Arc<AddressSpace>, manifest: &Manifest) -> Result<(), Failure> {
        let extents = copy.extents();
        let read_only = extents.iter().filter(|extent| extent.1 == Extent::ReadOnly);
        compare("plugged", &self.plugged, &extents.iter().map(|extent| extent.0).collect())?;
        compare("protected", &self.protected, &read_only.map(|extent| extent.0).collect())?;
        compare("in the balloon", &self.ballooned, &manifest.ballooned)?;
        let (found, believed) = (copy.stats()?.ballooned, self.ballooned.size());
        if found != believed {
            return Err(Failure::new(None, format!("the balloon has {found}, and should have {believed}")));
        }
        let mut reader = Direct { space: copy.clone(), number: 0 };
        for &(span, stamp) in &self.contents {
            program::execute(&mut reader, Order::Check(span, stamp))?;
        }
        Ok(())
    }
}

//! Loops and conditionals.

mod branch;
mod either;
mod growth;
mod loops;
mod witness;

use trtforge_layers::Region;

pub use branch::Branch;
pub(crate) use either::Either;
pub use growth::Growth;
pub use loops::Loop;

use crate::Builder;

/// A loop or conditional that is being built.
#[derive(Clone, Copy)]
pub(crate) struct OpenRegion {
    pub region: Region,
    pub first_layer: usize,
    pub is_loop: bool,
}

impl Builder {
    /// Starts a loop or conditional. The caller's `Drop` must call `close_region`.
    fn open_region(&self, is_loop: bool) -> OpenRegion {
        let region = Region(self.regions.replace(self.regions.get() + 1));
        let open =
            OpenRegion { region, first_layer: self.emitter.borrow().network.layers.len(), is_loop };
        self.open_regions.borrow_mut().push(open);
        open
    }

    fn close_region(&self, region: Region) {
        self.open_regions.borrow_mut().retain(|open| open.region != region);
    }

    pub(crate) fn is_in_region(&self) -> bool {
        !self.open_regions.borrow().is_empty()
    }
}

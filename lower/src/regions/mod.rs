//! Loops and conditionals.

mod branch;
mod loops;

use trtforge_layers::{Region, TensorType};

pub use branch::Branch;
pub use loops::Loop;

use crate::{Builder, Result, decline};

impl Builder {
    /// The caller's `Drop` closes it.
    fn open_region(&self) -> Region {
        self.open_regions.update(|count| count + 1);
        Region(self.regions.replace(self.regions.get() + 1))
    }

    fn close_region(&self) {
        self.open_regions.update(|count| count - 1);
    }

    /// TensorRT allows a shape that data decides only outside loops and conditionals.
    pub(crate) fn check_shape_in_region(&self, ty: &TensorType) -> Result<()> {
        let emitter = self.emitter.borrow();
        if self.open_regions.get() > 0 && ty.shape.iter().any(|dim| emitter.depends_on_data(dim)) {
            decline!(
                "it uses a tensor ({ty}) whose shape an earlier conditional decides from data, which TensorRT \
                 does not allow inside a loop or conditional; give both of that one's branches one shape"
            );
        }
        Ok(())
    }
}

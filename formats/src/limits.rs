//! What keeps a small file from expanding without end.

use crate::Parsed;

pub(crate) const MAX_NESTING: usize = 64;
const MAX_INLINED_NODES: usize = 1_000_000;
/// For all the tensors of a model that its file describes without listing their elements.
const MAX_IMPLIED_BYTES: usize = 1 << 30;

/// How far a model has grown beyond its file.
#[derive(Default)]
pub(crate) struct Expansion {
    nodes: usize,
    bytes: usize,
}

impl Expansion {
    /// Counts the nodes of a function or subgraph that is entered at this depth.
    pub fn add(&mut self, nodes: usize, nesting: usize) -> Parsed<()> {
        self.nodes += nodes + 1;
        if nesting > MAX_NESTING {
            return Err(format!(
                "functions and subgraphs are recursive, or nest deeper than {MAX_NESTING}"
            ));
        }
        if self.nodes > MAX_INLINED_NODES {
            return Err(format!(
                "the model's functions expand to more than {MAX_INLINED_NODES} nodes"
            ));
        }
        Ok(())
    }

    pub fn add_bytes(&mut self, bytes: usize) -> Parsed<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        match self.bytes > MAX_IMPLIED_BYTES {
            true => Err(format!(
                "the model's abbreviated tensors expand to more than {MAX_IMPLIED_BYTES} bytes"
            )),
            false => Ok(()),
        }
    }
}

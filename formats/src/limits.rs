//! What keeps a small file from expanding without end.

use crate::Parsed;

pub(crate) const MAX_NESTING: usize = 64;
const MAX_INLINED_NODES: usize = 500_000;
/// For the copies that inlining makes, and the tensors whose elements the file does not list.
const MAX_IMPLIED_BYTES: usize = 1 << 29;
/// TensorRT allows 8, and ONNX Runtime may run the rest.
const MAX_RANK: usize = 64;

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
                "the model's functions and sparse tensors expand to more than {MAX_IMPLIED_BYTES} bytes"
            )),
            false => Ok(()),
        }
    }
}

pub(crate) fn check_rank(rank: usize) -> Parsed<()> {
    if rank > MAX_RANK {
        Err(format!("it has {rank} axes, and the limit is {MAX_RANK}"))
    } else {
        Ok(())
    }
}

//! An engine's kernels, as `inspect` prints them.

use std::ops::Range;

use crate::reports::units::bytes;
use crate::reports::{Kernel, some_of};

/// A longer block is not looked for.
const LONGEST_BLOCK: usize = 256;
/// Fewer repeated kernels than this are listed, since a line about them would save little.
const FEWEST_HIDDEN: usize = 4;

/// Splits items into blocks, each with the number of times that it comes in a row.
fn repeated_blocks<T: PartialEq>(items: &[T]) -> Vec<(Range<usize>, usize)> {
    let (mut blocks, mut start) = (Vec::new(), 0);
    while start < items.len() {
        let rest = &items[start..];
        let count = |length: usize| {
            rest.chunks(length).take_while(|&block| *block == rest[..length]).count()
        };
        let lengths =
            (1..=LONGEST_BLOCK.min(rest.len() / 2)).rev().map(|length| (length, count(length)));
        let hidden = |&(length, count): &(usize, usize)| length * (count - 1);
        let (length, count) = lengths
            .max_by_key(hidden)
            .filter(|best| hidden(best) >= FEWEST_HIDDEN)
            .unwrap_or((1, 1));
        blocks.push((start..start + length, count));
        start += length * count;
    }
    blocks
}

/// With `folds`, a block of kernels with the same kinds and types is listed once.
pub fn lines(kernels: &[Kernel], folds: bool) -> Vec<String> {
    let forms = Vec::from_iter(kernels.iter().map(|kernel| (kernel.kind, kernel.signature())));
    let mut lines = Vec::new();
    for (block, count) in if folds { repeated_blocks(&forms) } else { vec![(0..kernels.len(), 1)] }
    {
        if count > 1 {
            lines.push(format!(
                "{count} times, up to kernel {}:",
                block.start + count * block.len() - 1
            ));
        }
        let margin = if count > 1 { '|' } else { ' ' };
        for number in block {
            let Kernel { name, kind, nodes, outputs, bytes: size, .. } = &kernels[number];
            let (origin, size) = (
                if nodes.is_empty() { name.clone() } else { some_of(nodes) },
                size.map_or("?".into(), bytes),
            );
            lines.push(format!("{margin}{number:>4}  {kind:13}  {size:>9}  {origin}"));
            lines.extend(outputs.first().map(|_| format!("{margin:33}{}", forms[number].1)));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortest_block_that_repeats_is_counted() {
        let blocks = repeated_blocks(b"xaabaabaabaabyy");
        assert_eq!(blocks, [(0..1, 1), (1..4, 4), (13..14, 1), (14..15, 1)]);
    }
}

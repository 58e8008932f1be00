//! Finds which of many layers cause an error, in a number of trials that does not grow with theirs.

use std::ops::Range;

use crate::Result;

/// Each round divides this many of the most harmful runs of layers, each into this many.
const DIVIDED: usize = 3;
const PIECES: usize = 4;

fn pieces(run: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let count = most.min(run.len());
    (0..count)
        .map(move |at| run.start + at * run.len() / count..run.start + (at + 1) * run.len() / count)
}

/// The harm of each of `count` layers, which are measured in runs: `first` of them, and then pieces of the
/// worst, until `most_trials` are spent. Layers that were only measured together share their harm equally, or
/// those among them do that `is_likely` picks.
///
/// `measure` gives the squared error that each run causes when it alone is rounded. It gets them in order.
pub(crate) fn harms(
    count: usize,
    [first, most_trials]: [usize; 2],
    is_likely: impl Fn(usize) -> bool,
    mut measure: impl FnMut(&[Range<usize>]) -> Result<Vec<f64>>,
) -> Result<Vec<f64>> {
    let (mut next, mut known, mut trials): (Vec<_>, _, _) =
        (pieces(0..count, first).collect(), Vec::new(), 0);
    while !next.is_empty() {
        trials += next.len();
        let measured = measure(&next)?;
        known.extend(next.drain(..).zip(measured));
        known.sort_by(|a: &(Range<usize>, f64), b| b.1.total_cmp(&a.1));
        let mut room = DIVIDED.min(most_trials.saturating_sub(trials) / PIECES);
        // A run with a thousandth of the worst one's harm is not worth knowing better.
        let least = known[0].1.min(1.0) / 1024.0;
        known.retain(|(run, harm)| {
            let is_divided = room > 0 && run.len() > 1 && *harm > least;
            room -= usize::from(is_divided);
            next.extend(pieces(run.clone(), PIECES).filter(|_| is_divided));
            !is_divided
        });
        next.sort_by_key(|run| run.start);
    }
    let mut each = vec![0.0; count];
    for (run, harm) in known {
        let has_likely = run.clone().any(&is_likely);
        let sharing = Vec::from_iter(run.filter(|&at| is_likely(at) || !has_likely));
        sharing.iter().for_each(|&at| each[at] = harm / sharing.len() as f64);
    }
    Ok(each)
}

/// The first of `counts` that is enough, or their end. As a rule few are, so it looks there first.
pub(crate) fn fewest(
    counts: Range<usize>,
    mut is_enough: impl FnMut(usize) -> Result<bool>,
) -> Result<usize> {
    let (mut low, mut high) = (counts.start, counts.end);
    while low < high {
        let middle = low.midpoint(high).min(3 * low + 2);
        if is_enough(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(high)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_harmful_layers_are_found_among_thousands() {
        let (harm, mut trials) = (|at: usize| if [17, 2900].contains(&at) { 1.0 } else { 1e-7 }, 0);
        let found = harms(
            4000,
            [8, 64],
            |_| true,
            |runs| {
                trials += runs.len();
                Ok(runs.iter().map(|run| run.clone().map(harm).sum()).collect())
            },
        );
        let found = found.unwrap();
        assert_eq!((0..4000).filter(|&at| found[at] > 0.1).collect::<Vec<_>>(), [17, 2900]);
        assert!(trials <= 64);
    }

    #[test]
    fn the_likely_layers_of_a_run_bear_its_harm() {
        let found = harms(8, [2, 2], |at| [1, 2].contains(&at), |_| Ok(vec![6.0, 8.0]));
        assert_eq!(found.unwrap(), [0.0, 3.0, 3.0, 0.0, 2.0, 2.0, 2.0, 2.0]);
    }
}

//! Divides an output into parts that differ in scale, so that the large ones hide no error in the small.

/// Values of about one size from this one on are a part of their own, if they lie `SIZE_GAP` times above all
/// others. So are a mask's fill values, which are then judged like any others.
const LARGE: f64 = 64.0;
const SIZE_GAP: f64 = 24.0;
/// Channels are told apart if both their sizes and their spreads differ by this factor.
const CHANNEL_GAP: f64 = 8.0;
/// Fewer elements that are not 0 do not show a channel's scale.
const FEWEST_IN_CHANNEL: f64 = 6.0;
/// Channels are not told apart if chance makes one that small more often than this.
const BY_CHANCE: f64 = 1e-4;
/// A channel that varies by less than this share of its size may be small by chance.
const LEAST_VARIATION: f64 = 1e-4;

/// The count, the sum and the sum of squares of some numbers.
#[derive(Clone, Copy, Default)]
pub(super) struct Moments([f64; 3]);

impl Moments {
    pub fn add(&mut self, x: f64) {
        self.0 = [self.0[0] + 1.0, self.0[1] + x, self.0[2] + x * x];
    }

    pub fn count(self) -> f64 {
        self.0[0]
    }

    /// The root mean square.
    pub fn size(self) -> f64 {
        (self.0[2] / self.0[0].max(1.0)).sqrt()
    }

    pub fn mean(self) -> f64 {
        self.0[1] / self.0[0].max(1.0)
    }

    /// The standard deviation.
    pub fn spread(self) -> f64 {
        (self.size().powi(2) - self.mean().powi(2)).max(0.0).sqrt()
    }
}

impl FromIterator<f64> for Moments {
    fn from_iter<I: IntoIterator<Item = f64>>(numbers: I) -> Self {
        let mut moments = Self::default();
        numbers.into_iter().for_each(|x| moments.add(x));
        moments
    }
}

/// The positions of the finite elements, in parts that are not empty. Gaps count `margin` times as wide as they are.
pub(super) fn parts(values: &[f64], shape: &[usize], margin: f64) -> Vec<Vec<usize>> {
    let finite = (0..values.len()).filter(|&at| values[at].is_finite()).collect();
    let (mut pending, mut whole): (Vec<Vec<usize>>, _) = (vec![finite], Vec::new());
    while let Some(part) = pending.pop() {
        // Probabilities have one scale, however small most of them are.
        let are_probabilities = part.iter().all(|&at| (0.0..=1.0).contains(&values[at]));
        let by_channel =
            || (0..shape.len()).find_map(|axis| by_channel(values, &part, (shape, axis), margin));
        match (!are_probabilities)
            .then(|| by_size(values, &part, margin).or_else(by_channel))
            .flatten()
        {
            Some((small, large)) => pending.extend([small, large]),
            None => whole.extend((!part.is_empty()).then_some(part)),
        }
    }
    whole
}

type Halves = (Vec<usize>, Vec<usize>);

/// Splits at the lowest gap in the sizes. Zeros stay with the smallest values.
fn by_size(values: &[f64], part: &[usize], margin: f64) -> Option<Halves> {
    // The least and the greatest size for each exponent. A gap is wider than one.
    let mut binades = vec![[f64::INFINITY, 0.0]; 1 << 11];
    for size in part.iter().map(|&at| values[at].abs()).filter(|&size| size > 0.0) {
        let [least, greatest] = &mut binades[(size.to_bits() >> 52) as usize];
        (*least, *greatest) = (least.min(size), size.max(*greatest));
    }
    binades.retain(|[_, greatest]| *greatest > 0.0);
    let runs = binades.chunk_by(|below, above| above[0] * margin < LARGE.max(below[1] * SIZE_GAP));
    // Values of all sizes leave a gap near 0 by chance.
    let is_narrow = |run: &&[[f64; 2]]| run[run.len() - 1][1] <= run[0][0] * SIZE_GAP * margin;
    let least_large = runs.skip(1).find(is_narrow)?[0][0];
    let (small, large): Halves = part.iter().partition(|&&at| values[at].abs() < least_large);
    // Among a few values, one is that small by chance, and more are below a narrower gap. Not so beside a fill.
    let is_fill = large.iter().all(|&at| values[at].abs() <= 2.0 * least_large);
    let sizes = small.iter().map(|&at| values[at].abs()).filter(|&size| size > 0.0);
    let gap = (least_large / sizes.clone().fold(0.0, f64::max)).min(SIZE_GAP);
    (is_fill || gap.powf(sizes.count() as f64) >= SIZE_GAP * SIZE_GAP).then_some((small, large))
}

/// Splits at the highest gap in the scales of the channels along an axis.
fn by_channel(
    values: &[f64],
    part: &[usize],
    (shape, axis): (&[usize], usize),
    margin: f64,
) -> Option<Halves> {
    let (length, step) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
    if length < 2 || (values.len() as f64) < length as f64 * FEWEST_IN_CHANNEL {
        return None;
    }
    let mut channels = vec![Moments::default(); length];
    for &at in part.iter().filter(|&&at| values[at] != 0.0) {
        channels[at / step % length].add(values[at]);
    }
    let shows_scale = |channel: &Moments| {
        channel.count() >= FEWEST_IN_CHANNEL && channel.spread() > channel.size() * LEAST_VARIATION
    };
    let mut known: Vec<_> = channels.iter().copied().filter(shows_scale).collect();
    known.sort_by(|a, b| b.size().total_cmp(&a.size()));
    // After a rectifier, half of all elements are small, and among a few rows so is a whole channel.
    let is_by_chance = |small: &[Moments]| {
        let sizes =
            part.iter().filter(|&&at| channels[at / step % length].size() > small[0].size());
        let sizes = sizes.map(|&at| values[at].abs()).filter(|&size| size > 0.0);
        let as_small = sizes.clone().filter(|&size| size <= 2.0 * small[0].size()).count();
        let share = as_small as f64 / sizes.count() as f64;
        length as f64 * share.powf(small.iter().map(|channel| channel.count()).sum()) > BY_CHANCE
    };
    let is_gap = |&at: &usize| {
        let (large, small, gap) = (known[at - 1], known[at], CHANNEL_GAP / margin);
        large.size() >= small.size() * gap
            && large.spread() >= small.spread() * gap
            && !is_by_chance(&known[at..])
    };
    let largest_small = known[(1..known.len()).find(is_gap)?].size();
    // A channel of a few or of equal values goes with the small ones only if some of those are its size.
    let smallest = known[known.len() - 1].size();
    let is_small = |channel: &Moments| (smallest..=largest_small).contains(&channel.size());
    Some(part.iter().partition(|&&at| is_small(&channels[at / step % length])))
}

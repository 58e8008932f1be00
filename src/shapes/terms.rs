//! Dimensions that an exporter names after others, such as `past_sequence_length + sequence_length`.

use super::Range;

/// The range of a sum of products of names and numbers. `None` for any other name, or if
/// `range_of` lacks a term.
pub(crate) fn range_from_terms(
    name: &str,
    range_of: &dyn Fn(&str) -> Option<Range<usize>>,
) -> Option<Range<usize>> {
    if !name.contains(['+', '-', '*']) {
        return None;
    }
    let mut total = [0i64; 3];
    for summand in name.replace('-', "+-").split('+') {
        let (is_subtracted, product) =
            summand.strip_prefix('-').map_or((false, summand), |rest| (true, rest));
        let mut ends = [1i64; 3];
        for factor in product.split('*').map(str::trim) {
            let Range { min, opt, max, .. } =
                factor.parse().ok().map(Range::exactly).or_else(|| range_of(factor))?;
            ends.iter_mut().zip([min, opt, max]).for_each(|(end, size)| {
                *end = end.saturating_mul(size.try_into().unwrap_or(i64::MAX))
            });
        }
        let ends = if is_subtracted { [-ends[2], -ends[1], -ends[0]] } else { ends };
        total.iter_mut().zip(ends).for_each(|(sum, end)| *sum = sum.saturating_add(end));
    }
    let [min, opt, max] = total.map(|end| end.clamp(0, i32::MAX.into()) as usize);
    Some(Range::new(min, opt, max))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(name: &str) -> Option<String> {
        let known = |name: &str| match name {
            "past" => Some(Range::new(0, 8, 100)),
            "new" => Some(Range::new(1, 2, 16)),
            _ => None,
        };
        range_from_terms(name, &known).map(|range| range.to_string())
    }

    #[test]
    fn sums_and_products_take_their_terms_ranges() {
        assert_eq!(range("past + new").unwrap(), "1:10:116");
        assert_eq!(range("2*new+1").unwrap(), "3:5:33");
        assert_eq!(range("past - new").unwrap(), "0:6:99");
    }

    #[test]
    fn other_names_have_no_range() {
        for name in ["past", "batch-size", "past + other", "past +", "-new", "floor(past/2) + 1"] {
            assert_eq!(range(name), None, "{name}");
        }
    }
}

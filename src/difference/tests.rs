use super::*;

fn agrees(actual: &[f32], expected: &[f32]) -> bool {
    let [actual, expected] = [actual, expected].map(|values| Tensor::vector(values.to_vec()));
    Tolerance::of(&Model::default(), DType::Float32).compare(&actual, &expected).is_tolerated()
}

#[test]
fn special_values_must_match() {
    assert!(agrees(&[f32::NAN, f32::INFINITY, 1.0001], &[f32::NAN, f32::INFINITY, 1.0]));
    assert!(!agrees(&[f32::NAN], &[1.0]) && !agrees(&[1.0], &[f32::NAN]));
    assert!(!agrees(&[f32::INFINITY], &[f32::NEG_INFINITY]) && !agrees(&[1.0], &[1.0, 1.0]));
}

#[test]
fn a_mask_excuses_no_other_element() {
    for fill in [-1e30, -1e9, -1e4, -100.0] {
        let masked = |last: f32| [fill, fill + 0.5, fill, fill - 1.0, 1.0, last];
        assert!(!agrees(&masked(2.01), &masked(2.0)) && agrees(&masked(2.001), &masked(2.0)));
        let [actual, expected] = [2.2, 2.0].map(|last| Tensor::vector(masked(last).to_vec()));
        let by_norm = Tolerance::of(&Model::default(), DType::Float16);
        assert!(!by_norm.compare(&actual, &expected).is_tolerated());
    }
}

#[test]
fn on_generated_inputs_means_that_vary_hide_no_error_of_a_long_row() {
    let error = |means: [f32; 3], length: usize| {
        let [actual, expected] = [0.02, 0.0].map(|shift| {
            let row = |mean: &f32| [mean + shift - 1.0, mean + shift + 1.0].repeat(length / 2);
            [Tensor::new(&[3, length], means.iter().flat_map(row).collect())]
        });
        let tolerance = Tolerance::of(&Model::default(), DType::Float16).for_generated_inputs();
        Expected::new(&expected, &[], tolerance, usize::MAX).errors(&actual)[0]
    };
    assert!((error([15.0, 4.0, 8.0], 2048) - 0.02).abs() < 1e-4);
    // Means that stay far from 0 count, and so do those of an image's short rows.
    assert!(error([-20.0, -21.0, -19.0], 2048) < 2e-3 && error([15.0, 4.0, 8.0], 64) < 3e-3);
}

fn error(actual: &[Tensor], expected: &[Tensor], ties: Ties, most_elements: usize) -> f64 {
    let tolerance = Tolerance::of(&Model::default(), DType::Float16);
    let expected = Expected::new(expected, &vec![ties; actual.len()], tolerance, most_elements);
    expected.errors(actual).into_iter().fold(0.0, f64::max)
}

/// Rows of two coordinates in pixels and a score, which falls. `change` gets each element's row and column.
fn detections(
    rows: impl IntoIterator<Item = usize>,
    change: impl Fn(usize, usize, f32) -> f32,
) -> Tensor {
    let row = |row: usize| {
        let values = [
            (row * 37 % 64) as f32 * 10.0,
            (row * 11 % 48) as f32 * 10.0,
            0.9 - (row / 2) as f32 / 25.0,
        ];
        [0, 1, 2].map(|column| change(row, column, values[column]))
    };
    let values: Vec<_> = rows.into_iter().flat_map(row).collect();
    Tensor::new(&[values.len() / 3, 3], values)
}

#[test]
fn boxes_in_pixels_hide_no_error_in_the_scores_beside_them() {
    let of = |actual| error(&[actual], &[detections(0..40, |_, _, x| x)], Ties::None, usize::MAX);
    for column in [0, 2] {
        assert!(of(detections(0..40, |_, at, x| if at == column { x * 1.1 } else { x })) > 0.05);
    }
    assert!(of(detections(0..40, |_, _, x| x * 1.001)) < 0.002);
}

#[test]
fn an_element_that_is_small_by_chance_is_no_part_of_its_own() {
    let values =
        |small: f32| Tensor::vector((1..200).map(|at| at as f32 * 90.0).chain([small]).collect());
    assert!(error(&[values(3.0)], &[values(1.0)], Ties::None, usize::MAX) < 1e-3);
}

#[test]
fn a_tiny_output_is_judged_by_its_own_size() {
    let [actual, expected] =
        [[0.0; 2], [1e-8, -2e-8]].map(|values: [f32; 2]| [Tensor::vector(values.into())]);
    assert!(error(&actual, &expected, Ties::None, usize::MAX) > 0.9);
}

#[test]
fn a_thinned_output_still_shows_one_nan() {
    let output = |second: f32| {
        [Tensor::vector((0..5000).map(|at| if at == 1 { second } else { 1.0 }).collect())]
    };
    assert_eq!(error(&output(f32::NAN), &output(1.0), Ties::None, 500), f64::INFINITY);
}

#[test]
fn only_rows_whose_scores_tie_may_change_places() {
    let (same, expected) = (|_, _, x| x, [detections(0..20, |_, _, x| x)]);
    let of = |actual, ties| error(&[actual], &expected, ties, usize::MAX);
    // Rows 2k and 2k + 1 have one score.
    let swapped = || detections((0..20).map(|row| row ^ 1), same);
    assert_eq!(of(swapped(), Ties::Reorder), 0.0);
    assert!(of(swapped(), Ties::None) > 0.1 && of(swapped(), Ties::Replace) > 0.1);
    assert!(of(detections((0..20).map(|row| row ^ 2), same), Ties::Reorder) > 0.1);
    // The list is cut off one row earlier, or half of it is lost.
    assert_eq!(of(detections(0..19, same), Ties::Reorder), 0.0);
    assert!(of(detections(0..10, same), Ties::Reorder) > 0.1);
    // Three rows give way to others with their scores, or all boxes are wrong.
    let moved =
        |count: usize| move |row, column, x| if row < count && column == 0 { x + 333.0 } else { x };
    assert_eq!(of(detections(0..20, moved(3)), Ties::Reorder), 0.0);
    assert!(of(detections(0..20, moved(20)), Ties::Reorder) > 0.1);
}

#[test]
fn a_few_classes_of_an_argmax_may_differ() {
    let classes =
        |wrong: i64| [Tensor::vector((0..900).map(|at| at % 7 + i64::from(at < wrong)).collect())];
    let of = |wrong, ties| error(&classes(wrong), &classes(0), ties, usize::MAX);
    assert_eq!([of(5, Ties::Replace), of(5, Ties::None)], [0.0, f64::INFINITY]);
    assert!(of(100, Ties::Replace) > 0.05);
}

#[test]
fn a_rectified_channel_of_a_few_rows_is_small_by_chance() {
    // Half of all elements are tiny, and so is all of the first channel, whose elements are off by half.
    let error_of = |rows: usize| {
        let rectified = |first: f32| {
            let value = |at: usize| match (at / 32, at % 32) {
                (row, 0) => first * (1 + row % 5) as f32,
                (row, channel) if (row + channel) % 2 == 0 => 1e-3,
                _ => 1.0 + (at % 7) as f32,
            };
            [Tensor::new(&[rows, 32], (0..rows * 32).map(value).collect())]
        };
        error(&rectified(1.5e-3), &rectified(1e-3), Ties::None, usize::MAX)
    };
    assert!(error_of(8) < 1e-3 && error_of(40) > 0.4);
}

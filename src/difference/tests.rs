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

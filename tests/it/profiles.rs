//! Several optimization profiles, and inputs whose values decide shapes.

use trtforge::{DType, Tensor};
use trtforge_formats::onnx::encode_tensor;

use crate::support::{Folder, Onnx, RUN, floats, value};

/// `x`, cut to `size[0]` elements.
pub fn cut() -> Onnx {
    let mut model =
        Onnx::new("n", &["y = Slice x zero size"]).constant("zero", Tensor::vector(vec![0i64]));
    model.graph.input.push(value("size", DType::Int64, "1"));
    model
}

/// A Fourier transform whose length is the input `size`, and so needs that input's range.
pub fn transform() -> Onnx {
    let mut model = Onnx::new("1 n 1", &["y = DFT x size"]);
    model.graph.input.push(value("size", DType::Int64, ""));
    model
}

fn folder(length: usize, size: i64) -> Folder {
    let folder = Folder::with(&cut());
    folder.input("x", &Tensor::vector((0..length).map(|number| number as f32).collect()));
    folder.write("in/input_1.pb", encode_tensor("size", &Tensor::vector(vec![size])));
    folder
}

#[test]
fn values_let_an_input_decide_a_shape() {
    let waits = |options: &str| {
        folder(5, 2).run(&format!("check model.onnx --json{options}")).succeeds().json()["waits"]
            .clone()
    };
    assert_eq!(
        [waits(""), waits(" --values size=1:2:3")],
        [serde_json::json!(["y"]), serde_json::json!([])]
    );
    for (size, expected) in [(2, floats(&[0.0, 1.0])), (-2, floats(&[0.0, 1.0, 2.0]))] {
        let folder = folder(5, size);
        folder.run(&format!("{RUN} --values size=-2:1:4")).succeeds();
        assert_eq!(folder.output().1, expected);
    }
    let folder = folder(5, 5);
    folder
        .run(&format!("{RUN} --values size=1:1:4"))
        .fails_with("element 0 of input `size` is 5, and must be from 1 to 4");
    assert_eq!(
        folder.run("check model.onnx --json --values size=1:2:3").succeeds().json()["split"]["outside"],
        serde_json::json!([])
    );
    for (option, cause) in [
        ("x=1", "needs an int32 or int64"),
        ("size=1x2", "with the 1 elements"),
        ("size=3:2:1", "MIN <= OPT"),
        ("z=1", "--values: the model has no input `z`"),
    ] {
        folder.run(&format!("check model.onnx --values {option}")).fails_with(cause);
    }
}

#[test]
fn a_range_with_a_step_allows_only_its_steps() {
    let run = |length, size, ranges: &str| folder(length, size).run(&format!("{RUN} {ranges}"));
    for ranges in ["--dim n=2:6:10:4", "--shape x=2:6:10:4", "--dim n=2:2:6:4/10"] {
        let ranges = format!("{ranges} --values size=1:1:5:2");
        run(6, 3, &ranges).succeeds();
        run(7, 3, &ranges).fails_with("must be from 2 to 10 in steps of 4");
        run(6, 2, &ranges).fails_with("must be from 1 to 5 in steps of 2");
    }
    for range in ["2:5:10:4", "2:6:9:4", "2:6:10:0"] {
        run(6, 1, &format!("--dim n={range}")).fails_with("multiples of a positive STEP");
    }
    run(6, 1, "--dim n=2:2:6:4/7:8:9").fails_with("differ in a step");
}

#[test]
fn inputs_must_fit_one_whole_profile() {
    let run = |length, size| {
        folder(length, size).run(&format!("{RUN} --dim n=1:2:3/6:7:8 --values size=1:1:2/4:5:6"))
    };
    run(3, 2).succeeds();
    run(6, 5).succeeds();
    run(4, 2).fails_with("none of the profiles");
    run(7, 1).fails_with("none of the profiles");
    let folder = folder(1, 1);
    folder
        .run("check model.onnx --dim n=1/2 --values size=1/2/3")
        .fails_with("`n` has ranges for 2 profiles");
    folder.run("check model.onnx --dim n=1/2 --fallback").fails_with("one optimization profile");
}

#[test]
#[cfg(feature = "tensorrt")]
#[ignore = "needs the wheels; run `cargo xtask test`"]
fn each_profile_is_built_and_verified() {
    let (folder, options) =
        (folder(1, 1), "model.onnx --dim n=1:2:3/6:7:8 --values size=1:1:2/4:5:6");
    let log =
        folder.run(&format!("build {options} -o engine --log-level verbose")).succeeds().stderr;
    assert!(log.contains("profile 1"), "{log}");
    let verified = folder.run(&format!("verify {options}")).succeeds().stdout;
    assert!(
        ["x[1]", "x[3]", "x[6]", "x[8]"].iter().all(|shape| verified.contains(shape)),
        "{verified}"
    );
}

#[test]
fn no_text_makes_a_shape_option_panic() {
    use trtforge::{Named, Range, Shape};
    const PIECES: [&str; 13] = [
        "x",
        "n",
        "size",
        "=",
        ":",
        "-",
        "0",
        "1",
        "7",
        "2147483648",
        "99999999999999999999",
        " ",
        "é",
    ];
    let (model, mut accepted) = (cut().try_read().unwrap(), 0);
    for seed in 0..200_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let text = format!(
            "{}={}",
            PIECES[rng.usize(..3)],
            (0..rng.usize(..6)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect::<String>()
        );
        let mut options = trtforge::ShapeOptions::default();
        match rng.u8(..3) {
            0 => options.shapes.extend(text.parse::<Named<Range<Shape>>>()),
            1 => options.dims.extend(text.parse::<Named<Range<usize>>>()),
            _ => options.values.extend(text.parse::<Named<Range<Shape<i64>>>>()),
        }
        let is_given = options.shapes.len() + options.dims.len() + options.values.len() > 0;
        let settings = || trtforge::Settings { shapes: vec![options], ..Default::default() };
        match is_given.then(|| trtforge::Compiler::new(settings()).check(&model)) {
            Some(Ok(_)) => accepted += 1,
            None | Some(Err(trtforge::Error::Setting(..))) => {}
            Some(Err(error)) => panic!("{text}: {error}"),
        }
    }
    assert!(accepted > 1000);
}

//! The first axis counts as a batch only if the rows are independent.

use trtforge::Tensor;

use crate::support::{Onnx, int_attribute, ints_attribute};

fn verdict(model: Onnx) -> String {
    let constants = [
        ("first", vec![0i64]),
        ("last", vec![-1]),
        ("flat", vec![-1, 4]),
        ("back", vec![-1, 3, 4]),
        ("turned", vec![3, -1, 4]),
        ("end", vec![-99]),
    ];
    let model = constants
        .into_iter()
        .fold(model, |model, (name, values)| model.constant(name, Tensor::vector(values)));
    let model = model.constant("w", Tensor::new(&[4, 4], (0..16).map(|at| at as f32).collect()));
    model
        .compile(&["n=1:2:8"])
        .network
        .check_batch_axis()
        .map_or_else(|error| error.to_string(), |()| "batch".into())
}

fn model(nodes: &[&str]) -> Onnx {
    Onnx::new("n 3 4", nodes)
}

#[test]
fn rows_are_followed_through_reshapes_transposes_and_products() {
    let swap = || ints_attribute("perm", &[1, 0, 2]);
    for model in [
        model(&["y = Softmax x"]),
        model(&["u = Unsqueeze x first", "r = Resize u none twice", "y = Squeeze r first"])
            .constant("none", Tensor::vector(Vec::<f32>::new()))
            .constant("twice", Tensor::vector(vec![1f32, 1.0, 2.0, 2.0])),
        model(&["m = ReduceMean x last", "y = Sub x m"]),
        model(&["r = Reshape x flat", "p = MatMul r w", "y = Reshape p back"]),
        model(&[
            "t = Transpose x",
            "r = Reshape t flat",
            "p = MatMul r w",
            "u = Reshape p turned",
            "y = Transpose u",
        ])
        .attribute(0, swap())
        .attribute(4, swap()),
        model(&["s = Shape x", "c = ConstantOfShape s", "y = Add x c"]),
        model(&["s = Shape x", "n = Gather s first", "k = Concat n ones", "y = Tile row k"])
            .attribute(2, int_attribute("axis", 0))
            .constant("ones", Tensor::vector(vec![1i64]))
            .constant("row", Tensor::new(&[1, 2], vec![1f32, 2.0])),
    ] {
        assert_eq!(verdict(model), "batch");
    }
}

#[test]
fn a_gather_may_name_its_own_row_and_no_other() {
    let gather = |range: &str, indices: &str| {
        let nodes = [
            "s = Shape x",
            "n = Gather s zero",
            &format!("r = Range {range}"),
            "row = Unsqueeze r last",
            "z = Shape row",
            "column = Expand first z",
            "own = Mul row first",
            &format!("i = Concat {indices}"),
            "y = GatherND x i",
        ];
        let scalars = [("zero", 0i64), ("one", 1), ("down", -1)];
        let model = scalars.into_iter().fold(model(&nodes), |model, (name, value)| {
            model.constant(name, Tensor::scalar(value))
        });
        verdict(model.attribute(7, int_attribute("axis", 1)))
    };
    assert_eq!(gather("zero n one", "row column column"), "batch");
    for (range, indices) in [
        ("n zero down", "row column column"),
        ("zero n one", "column row column"),
        ("zero n one", "row row column"),
        ("zero n one", "own column column"),
    ] {
        assert!(gather(range, indices).contains("may mix"), "{range}: {indices}");
    }
}

#[test]
fn what_mixes_or_counts_the_rows_is_named() {
    for (model, node) in [
        (model(&["y = Softmax x"]).attribute(0, int_attribute("axis", 0)), "`y`"),
        (model(&["m = ReduceMean x first", "y = Sub x m"]), "`m`"),
        (model(&["y = CumSum x first"]), "`y`"),
        (model(&["y = Slice x last end first last"]), "`y`"),
        (
            model(&["s = Shape x", "n = Gather s first", "f = Cast n", "y = Div x f"])
                .attribute(2, int_attribute("to", 1)),
            "node",
        ),
        (
            model(&["t = Transpose x", "y = Reshape t back"])
                .attribute(0, ints_attribute("perm", &[1, 0, 2])),
            "`y`",
        ),
        (
            model(&[
                "s = Shape x",
                "n = Gather s first",
                "f = Cast n",
                "root = Sqrt f",
                "count = Cast root",
                "part = Slice x first count last",
                "y = ReduceSum part last",
            ])
            .attribute(2, int_attribute("to", 1))
            .attribute(4, int_attribute("to", 7)),
            "node",
        ),
        (model(&["y = Reshape x flat"]), "output `y`"),
    ] {
        let verdict = verdict(model);
        assert!(verdict.contains(node), "{node}: {verdict}");
    }
    assert!(verdict(Onnx::new("3 n", &["y = Relu x"])).starts_with("the inputs"));
}

//! The evaluator refuses the indices that TensorRT leaves undefined, or hides with zeros.

use trtforge::convert::{Builder, Dim};
use trtforge::{DType, Tensor};
use trtforge_layers::{GatherMode, LayerKind, ScatterMode};
use trtforge_tensor::Bounds;

use crate::support::{Folder, Onnx, RUN, floats, value};

/// One layer as it is given, on three floats whose count is dynamic.
fn evaluate(kind: &LayerKind, operands: &[Tensor]) -> Result<Tensor, String> {
    let b = Builder::default();
    let x = b.input("x", DType::Float32, vec![Dim::symbol(None, Bounds::new(1, 8))]).unwrap();
    let values: Vec<_> =
        [x].into_iter().chain(operands.iter().map(|it| it.clone().into())).collect();
    b.output("y", &b.layer(kind.clone(), &values.iter().collect::<Vec<_>>()).unwrap()).unwrap();
    let outputs = trtforge_eval::run(&b.finish(), &[floats(&[1.0, 2.0, 3.0])]);
    outputs.map(|outputs| outputs[0].clone()).map_err(|error| error.to_string())
}

#[test]
fn a_layer_takes_no_negative_index_into_a_dynamic_axis() {
    let gather = LayerKind::Gather { mode: GatherMode::Default, axis: 0, batch_dims: 0 };
    assert_eq!(evaluate(&gather, &[Tensor::vector(vec![2i64])]).unwrap(), floats(&[3.0]));
    assert!(
        evaluate(&gather, &[Tensor::vector(vec![-1i64])]).unwrap_err().contains("negative index")
    );
}

#[test]
fn a_layer_scatters_twice_to_one_place_only_what_is_equal() {
    let scatter = LayerKind::Scatter { mode: ScatterMode::Element, axis: 0 };
    let twice = |updates| evaluate(&scatter, &[Tensor::vector(vec![1i64, 1]), floats(updates)]);
    assert_eq!(twice(&[7.0, 7.0]).unwrap(), floats(&[1.0, 7.0, 3.0]));
    assert!(twice(&[7.0, 8.0]).unwrap_err().contains("repeated"));
}

#[test]
fn a_token_beyond_the_vocabulary_is_an_error() {
    let mut model =
        Onnx::new("", &["y = Gather table ids"]).constant("table", floats(&[1.0, 2.0, 3.0]));
    model.graph.input = vec![value("ids", DType::Int64, "2")];
    let folder = Folder::with(&model);
    folder.input("ids", &Tensor::vector(vec![-3i64, 2]));
    folder.run(RUN).succeeds();
    assert_eq!(folder.output().1, floats(&[1.0, 3.0]));
    for id in [3i64, -4] {
        folder.input("ids", &Tensor::vector(vec![0, id]));
        folder.run(RUN).fails_with("out of range for a dimension of 3");
    }
}

//! The ONNX reader.

use std::os::unix::fs::symlink;

use trtforge::{Tensor, read_model};
use trtforge_formats::onnx::proto;

use crate::support::{Folder, Onnx, float_attribute, floats, node};

fn weighted() -> Onnx {
    Onnx::new("2", &["y = Mul x w"]).constant("w", floats(&[2.0, 3.0]))
}

fn external(location: &str, offset: usize) -> Onnx {
    let mut model = weighted();
    let entries = [("location", location.to_owned()), ("offset", offset.to_string())];
    let weights = &mut model.graph.initializer[0];
    weights.external_data =
        entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
    (weights.is_external, weights.raw_data) = (true, None);
    model
}

/// Whether the tensor's bytes lie in this process's mapping of the file.
fn is_mapped_from(tensor: &Tensor, file: &str) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains(file)).any(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).unwrap());
        (start..end).contains(&tensor.bytes().as_ptr().addr())
    })
}

#[test]
fn weights_stay_in_the_mapped_file_all_the_way_to_the_network() {
    let mut as_float_data = weighted();
    let weights = &mut as_float_data.graph.initializer[0];
    weights.float_data = weights.raw_data.take().into_iter().collect();
    for model in [weighted(), as_float_data] {
        let trtforge_layers::LayerKind::Constant(tensor) =
            &model.compile(&[]).network.layers[0].kind
        else {
            panic!()
        };
        assert_eq!(*tensor, floats(&[2.0, 3.0]));
        assert!(is_mapped_from(tensor, "model.onnx"));
    }
}

#[test]
fn external_data_is_mapped_from_its_offset() {
    let folder = Folder::with(&external("data/weights.bin", 3));
    folder.write("data/weights.bin", [b"abc".as_slice(), floats(&[5.0, 7.0]).bytes()].concat());
    let weights = &read_model(&folder.path("model.onnx")).unwrap().graph.constants[0].1;
    assert_eq!(*weights, floats(&[5.0, 7.0]));
    assert!(is_mapped_from(weights, "weights.bin"));

    let folder = Folder::with(&external("weights.bin", 4));
    folder.write("weights.bin", [0; 8]);
    assert!(read_model(&folder.path("model.onnx")).unwrap_err().problem.contains("truncated"));
}

#[test]
fn external_data_cannot_leave_the_models_folder() {
    let folder = Folder::new();
    let secret = folder.write("secret", [1; 8]);
    folder.write("download/placeholder", "");
    symlink(&secret, folder.path("download/link")).unwrap();
    symlink(folder.path(""), folder.path("download/up")).unwrap();
    for location in ["../secret", secret.to_str().unwrap(), "link", "up/secret"] {
        let error = read_model(&folder.write("download/model.onnx", external(location, 0).bytes()))
            .unwrap_err();
        assert!(error.problem.contains("outside the model's folder"), "{location}: {error}");
    }
}

#[test]
fn a_model_in_the_hugging_face_cache_loads() {
    let folder = Folder::new();
    folder.write("blobs/0a", external("model.data", 0).bytes());
    folder.write("blobs/0b", floats(&[5.0, 7.0]).bytes());
    folder.write("snapshots/main/onnx/config.json", "");
    symlink("../../../blobs/0a", folder.path("snapshots/main/onnx/model.onnx")).unwrap();
    symlink("../../../blobs/0b", folder.path("snapshots/main/onnx/model.data")).unwrap();
    let model = read_model(&folder.path("snapshots/main/onnx/model.onnx")).unwrap();
    assert_eq!(model.graph.constants[0].1, floats(&[5.0, 7.0]));
}

#[test]
fn a_sparse_initializer_is_expanded() {
    let mut model = Onnx::new("2 2", &["y = Mul x w"])
        .constant("w", floats(&[5.0]))
        .constant("at", Tensor::new(&[1, 2], vec![1i64, 0]));
    let [values, indices] = std::mem::take(&mut model.graph.initializer).try_into().unwrap();
    model.graph.sparse_initializer.push(proto::SparseTensor { values, indices, dims: vec![2, 2] });
    assert_eq!(
        model.try_read().unwrap().graph.constants[0].1,
        floats(&[0.0, 0.0, 5.0, 0.0]).reshaped(&[2, 2])
    );
}

fn function(name: &str, outputs: &[&str], nodes: Vec<proto::Node>) -> proto::Function {
    let output = outputs.iter().map(|&name| name.into()).collect();
    proto::Function {
        domain: "local".into(),
        name: name.into(),
        input: vec!["a".into()],
        output,
        node: nodes,
        ..Default::default()
    }
}

fn passing_on(line: &str, attribute: &str, from: &str) -> proto::Node {
    let reference =
        proto::Attribute { ref_attr_name: from.into(), ..float_attribute(attribute, 0.0) };
    proto::Node { attribute: vec![reference], ..node(line) }
}

#[test]
fn local_functions_nest_and_take_attributes_and_defaults() {
    let mut leak = function("Leak", &["b"], vec![passing_on("b = LeakyRelu a", "alpha", "slope")]);
    leak.attribute_proto.push(float_attribute("slope", 0.5));
    let twice = function(
        "Twice",
        &["c", "a"],
        vec![passing_on("b = local::Leak a", "slope", "first"), node("c = local::Leak b")],
    );
    let mut model = Onnx::new("1", &["once same = local::Twice x", "y = Add once same"])
        .attribute(0, float_attribute("first", 3.0));
    model.functions = vec![leak, twice];
    assert_eq!(
        model.compile(&[]).run_on_cpu(&[floats(&[-2.0])]).unwrap(),
        [floats(&[-2.0 * 3.0 * 0.5 - 2.0])]
    );
}

#[test]
fn a_recursive_function_is_an_error() {
    let mut model = Onnx::new("1", &["y = local::Again x"]);
    model.functions = vec![function("Again", &["b"], vec![node("b = local::Again a")])];
    assert!(model.try_read().unwrap_err().problem.contains("recursive"));
}

#[test]
fn opsets_7_to_29_convert_and_a_later_one_is_refused_by_number() {
    for opset in 7..=29 {
        let compiled = Onnx { opset, ..weighted() }.compile(&[]);
        assert_eq!(compiled.run_on_cpu(&[floats(&[1.0, 2.0])]).unwrap(), [floats(&[2.0, 6.0])]);
    }
    assert!(Onnx { opset: 30, ..weighted() }.try_read().unwrap_err().problem.contains("opset 30"));
}

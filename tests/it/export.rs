//! `trtforge export`: the file, what it records, and the command that it prints.

use serde_json::{Value, json};
use trtforge::internals::sample_tensor;
use trtforge::onnx_runtime::{OrtModel, Purpose};
use trtforge::{Compiler, DType, Model, ParserVersion, Tensor};
use trtforge_formats::onnx::proto::{self, Message};
use trtforge_formats::onnx::tensor_to_proto;
use trtforge_graph::DeclaredDim;

use crate::fusion::block;
use crate::support::{
    Finished, Folder, Onnx, RUN, float_attribute, int_attribute, ints_attribute, node, subgraph,
    value,
};

const EXPORT: &str = "export model.onnx -o out.onnx";

fn export(folder: &Folder, options: &str) -> Finished {
    folder.run(format!("{EXPORT} {options}").trim_end())
}

fn written(folder: &Folder) -> Model {
    trtforge::read_model(&folder.path("out.onnx")).unwrap()
}

fn operators(model: &Model) -> Vec<String> {
    model.graph.nodes.iter().map(|node| node.kind.key().to_string()).collect()
}

fn run(folder: &Folder, name: &str, purpose: Purpose, shape: &[usize]) -> trtforge::Result<Tensor> {
    let outputs = OrtModel::open(&folder.path(name), purpose)?.run(&[sample_tensor(
        DType::Float32,
        shape,
        1,
    )])?;
    Ok(outputs[0].clone().unwrap())
}

/// The file passes ONNX's checker, and ONNX Runtime gets the model's result from it.
#[track_caller]
fn is_right(folder: &Folder, shape: &[usize], tolerance: f32) {
    let environment = std::env::var_os("VIRTUAL_ENV").expect("`cargo xtask test` sets it");
    let mut checker =
        folder.command_of(std::path::Path::new(&environment).join("bin/python"), "-c");
    Finished::of(checker.arg("import onnx; onnx.checker.check_model('out.onnx', full_check=True)"))
        .succeeds();
    let [expected, actual] = ["model.onnx", "out.onnx"]
        .map(|name| run(folder, name, Purpose::Reference, shape).unwrap());
    assert_eq!(actual.shape(), expected.shape());
    let errors = actual
        .to_f32()
        .iter()
        .zip(&*expected.to_f32())
        .map(|(a, b)| (a - b).abs())
        .collect::<Vec<_>>();
    assert!(errors.iter().all(|&error| error <= tolerance), "{actual:?}, expected {expected:?}");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn the_file_keeps_names_records_its_bounds_and_is_the_same_each_time() {
    let folder = Folder::with(&block("t", &[]));
    let options = "--dim t=1:8:16 --precision fp16";
    Finished::of(folder.command(&format!("{EXPORT} {options}")).env_remove("VIRTUAL_ENV"))
        .succeeds();
    let (first, model) = (folder.read("out.onnx"), written(&folder));
    export(&folder, options).succeeds();
    assert!(folder.read("out.onnx") == first);
    is_right(&folder, &[2, 7, 64], 2e-2);

    assert_eq!(
        [model.names(&model.graph.inputs), model.names(&model.graph.outputs)],
        [["x"], ["y"]]
    );
    for (port, axis) in [(model.graph.inputs[0], 1), (model.graph.outputs[0], 2)] {
        assert_eq!(
            model[port].declared.as_ref().unwrap().shape.as_ref().unwrap()[axis],
            DeclaredDim::Named("t".into())
        );
    }
    let operator_of = |name: &str| {
        model
            .graph
            .nodes
            .iter()
            .find(|node| node.name == name)
            .map(|node| node.kind.key().to_string())
    };
    assert_eq!(operator_of("y").unwrap(), "MatMul");
    let recorded: Value = serde_json::from_str(&model.header.metadata["trtforge.export"]).unwrap();
    assert_eq!(recorded["profiles"][0][0]["dims"][1], json!({ "min": 1, "opt": 8, "max": 16 }));
    assert_eq!([&recorded["format"], &recorded["tensorrt"]], [&json!(1), &json!("10.3")]);
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_size_beyond_the_bounds_fails_and_with_no_bounds_each_size_is_right() {
    let nodes = ["first = Slice x zero four", "y = ReduceSum first"];
    let model = Onnx::new("n", &nodes)
        .constant("zero", Tensor::vector(vec![0i64]))
        .constant("four", Tensor::vector(vec![4i64]));
    let folder = Folder::with(&model);
    export(&folder, "--dim n=1:2:4").succeeds();
    is_right(&folder, &[4], 1e-6);
    for purpose in [Purpose::Reference, Purpose::Speed] {
        let error = run(&folder, "out.onnx", purpose, &[5]).unwrap_err().to_string();
        assert!(error.contains("within_the_exported_bounds"), "{error}");
    }
    assert!(export(&folder, "").succeeds().stdout.contains("'--maxShapes=x:<n>'"));
    [0, 3, 900].into_iter().for_each(|size| is_right(&folder, &[size], 1e-6));
}

#[test]
#[cfg(feature = "tensorrt")]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn the_printed_command_is_one_that_a_shell_and_exec_take() {
    let mut model = Onnx::new("", &["y = Relu $(a):0"]);
    model.graph.input = vec![value("$(a):0", DType::Float32, "n 3")];
    let folder = Folder::with(&model);
    let printed = export(&folder, "--dim n=1:2:4/5:6:8").succeeds().stdout;
    let command = printed.lines().last().unwrap().replace("trtexec", "\"$0\" exec --skipInference");
    assert!(command.contains("--stronglyTyped") && command.contains("--profile=1"), "{command}");
    Finished::of(folder.command_of("sh", "-c").args([&command, crate::support::BINARY])).succeeds();
    assert!(folder.path("out.onnx.engine").exists());
}

#[test]
fn a_newer_tensorrt_allows_newer_operators() {
    let mut model = Onnx::new("1 2 8 64", &["r = RotaryEmbedding x c c", "y = Attention r x x"])
        .attribute(1, int_attribute("is_causal", 1));
    model.opset = 23;
    let folder = Folder::with(&model.constant("c", sample_tensor(DType::Float32, &[1, 8, 32], 2)));
    let newer_ones = |version: &str| {
        export(&folder, &format!("--precision fp16 --tensorrt {version}")).succeeds();
        let model = written(&folder);
        (
            ["Attention", "RotaryEmbedding"].map(|name| operators(&model).contains(&name.into())),
            model.header.opsets[""],
        )
    };
    assert_eq!(newer_ones("10.13.3"), ([false, false], 20));
    assert_eq!(newer_ones("10.14"), ([true, false], 23));
    assert_eq!(newer_ones("RTX-1.8"), ([true, true], 23));
    let too_old = export(&folder, "--tensorrt 8.6");
    assert!(
        too_old.status == Some(2) && too_old.stderr.contains("older than 10.3"),
        "{}",
        too_old.stderr
    );
}

#[test]
fn a_wider_type_is_told_and_a_refusal_writes_nothing() {
    let mut model = Onnx::new("", &["y = Neg x"]);
    model.graph.input = vec![value("x", DType::Int16, "3")];
    assert!(export(&Folder::with(&model), "").succeeds().stderr.contains("`x` is int32"));
    let folder = Folder::with(&Onnx::new("3", &["y = custom::Unknown x"]));
    assert_eq!(export(&folder, "").status, Some(3));
    assert!(!folder.path("out.onnx").exists());
    folder.run("export model.onnx -o model.onnx").fails_with("model.onnx");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn weights_that_do_not_fit_go_into_one_file_beside_it() {
    let model = block("5", &[]);
    let folder = Folder::with(&model);
    let exported =
        Compiler::default().export(&model.try_read().unwrap(), ParserVersion::default()).unwrap();
    let report = exported.save_within(&folder.path("out.onnx"), 10_000).unwrap();
    assert!(report.bytes <= 10_000 && report.files_beside.len() == 1);
    is_right(&folder, &[2, 5, 64], 1e-5);
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn nodes_that_stay_mean_the_same_in_the_files_opset() {
    let nodes = [
        "a = Relu x",
        "b = Softmax a",
        "c = Clip b",
        "d = Pad c",
        "e = Slice d",
        "f = ReduceMax e",
        "g = Unsqueeze f",
        "h i = Split g",
        "y = Sub h i",
    ];
    let attributes = [
        (2, float_attribute("max", 0.1)),
        (3, ints_attribute("pads", &[0, 1, 0, 0, 1, 0])),
        (3, float_attribute("value", 0.05)),
        (4, ints_attribute("starts", &[0, 1])),
        (4, ints_attribute("ends", &[2, 9])),
        (5, ints_attribute("axes", &[2])),
        (6, ints_attribute("axes", &[1])),
    ];
    let model =
        attributes.into_iter().fold(Onnx::new("2 3 4", &nodes), |model, (node, attribute)| {
            model.attribute(node, attribute)
        });
    let folder = Folder::with(&Onnx { opset: 9, ..model });
    let kept = "Softmax,Clip,Pad,Slice,ReduceMax,Unsqueeze,Split";
    let printed = export(&folder, &format!("--fallback --min-segment-size 1 --keep-out-op {kept}"))
        .succeeds()
        .stdout;
    assert!(printed.contains("ONNX Runtime with a TensorRT provider"), "{printed}");
    assert!(kept.split(',').all(|name| operators(&written(&folder)).contains(&name.into())));
    is_right(&folder, &[2, 3, 4], 1e-6);
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn weights_go_beside_the_file_that_a_link_names() {
    let model = block("5", &[]);
    let folder = Folder::with(&model);
    std::os::unix::fs::symlink(folder.write("store/real.onnx", ""), folder.path("out.onnx"))
        .unwrap();
    let exported =
        Compiler::default().export(&model.try_read().unwrap(), ParserVersion::default()).unwrap();
    exported.save_within(&folder.path("out.onnx"), 10_000).unwrap();
    let [expected, actual] = ["model.onnx", "store/real.onnx"]
        .map(|name| run(&folder, name, Purpose::Reference, &[2, 5, 64]).unwrap());
    assert!(actual.to_f32().iter().zip(&*expected.to_f32()).all(|(a, b)| (a - b).abs() < 1e-5));
    trtforge::read_model(&folder.path("out.onnx")).unwrap();
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_parser_that_loops_over_a_cumulative_sum_gets_none() {
    let nodes = ["r = Relu x", "at = NonZero r", "y = Cast at"];
    let folder = Folder::with(&Onnx::new("n 50", &nodes).attribute(2, int_attribute("to", 1)));
    for (version, has_sum) in [("10.7", false), ("10.8", true)] {
        export(&folder, &format!("--dim n=1:2:9 --tensorrt {version}")).succeeds();
        assert_eq!(operators(&written(&folder)).contains(&"CumSum".into()), has_sum);
        [1, 9].into_iter().for_each(|rows| is_right(&folder, &[rows, 50], 0.0));
    }
}

/// A parser computes ONNX's random operators once, before the loop. So does this test, with constants.
#[test]
fn random_numbers_differ_in_each_iteration_even_if_they_are_drawn_once() {
    const COUNT: usize = 200;
    for (operator, mean, variance) in [("Uniform", 0.5, 1.0 / 12.0), ("Normal", 0.0, 1.0)] {
        let nodes = vec![node("on = Identity go"), node(&format!("r = Random{operator}Like x"))];
        let model = Onnx::new("200", &["y = Loop count yes"])
            .attribute(0, subgraph("body", "i go", nodes, "on r"))
            .constant("count", Tensor::scalar(COUNT as i64))
            .constant("yes", Tensor::scalar(1i64).cast(DType::Bool));
        let folder = Folder::with(&model);
        export(&folder, "").succeeds();
        let mut file = proto::Model::decode(&folder.read("out.onnx")[..]).unwrap();
        draw_once(file.graph.as_mut().unwrap(), &mut fastrand::Rng::with_seed(1));
        folder.write("model.onnx", file.encode_to_vec());
        folder.input("x", &Tensor::vector(vec![0f32; COUNT]));
        folder.run(RUN).succeeds();
        let standard = |x: &f32| (x - mean) / f32::sqrt(variance);
        let numbers: Vec<_> = folder.output().1.to_f32().iter().map(standard).collect();
        let mean_product = |lag: usize| {
            numbers.iter().zip(&numbers[lag..]).map(|(a, b)| a * b).sum::<f32>()
                / numbers.len() as f32
        };
        // With itself, with its neighbour, and with the next two iterations.
        for (lag, expected) in [(0, 1.0), (1, 0.0), (COUNT, 0.0), (2 * COUNT, 0.0)] {
            assert!((mean_product(lag) - expected).abs() < 0.03, "{operator} at {lag}");
        }
    }

    fn draw_once(graph: &mut proto::Graph, rng: &mut fastrand::Rng) {
        for drawn in graph.node.extract_if(.., |node| node.op_type.starts_with("Random")) {
            let numbers = Tensor::vector((0..COUNT).map(|_| rng.f32()).collect());
            graph.initializer.push(tensor_to_proto(&drawn.output[0], &numbers));
        }
        let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
        attributes
            .filter_map(|attribute| attribute.g.as_mut())
            .for_each(|body| draw_once(body, rng));
    }
}

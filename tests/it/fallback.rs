//! `--fallback`, the dry run, and the models that hold engines.

use std::path::Path;

use bytes::Bytes;
use serde_json::json;
use trtforge::Artifact;
use trtforge::Tensor;
use trtforge::internals::Executor;
use trtforge::internals::sample_tensor;
use trtforge::internals::stored::{self, Provider};
use trtforge::partition::segment_nodes;
use trtforge::{DType, Model};

use crate::segments::partitioned;
use crate::support::{Finished, Folder, Onnx, RUN, floats, int_attribute};

/// Gives the negated first position of each distinct element of `a`, which it finds in float64.
fn data_dependent() -> Onnx {
    let nodes = [
        "a = Relu x",
        "wide = Cast a",
        "root = Sqrt wide",
        "values b = Unique root",
        "c = Cast b",
        "y = Neg c",
    ];
    Onnx::new("4", &nodes)
        .attribute(1, int_attribute("to", 11))
        .attribute(4, int_attribute("to", 1))
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn run_falls_back_and_says_so() {
    let folder = Folder::with(&data_dependent());
    folder.input("x", &floats(&[-1.0, 2.0, 0.0, 3.0]));
    assert_eq!(folder.run(RUN).status, Some(3));
    let stderr = folder.run(&format!("{RUN} --fallback")).succeeds().stderr;
    assert!(
        stderr.contains("TensorRT has no float64") && stderr.contains("Unique: `values`"),
        "{stderr}"
    );
    assert!(stderr.contains("have no bound: `b_0`"), "{stderr}");
    assert_eq!(*folder.output().1.to_f32(), [0.0, -1.0, -3.0]);

    let bounded = "--fallback --dim b_0=0:2:4 --min-segment-size 1";
    let split =
        &folder.run(&format!("check model.onnx --json {bounded}")).succeeds().json()["split"];
    assert_eq!(split["segments"][1]["nodes"], json!(["c", "y"]));
    assert_eq!(
        split["segments"][1]["inputs"],
        json!([{ "name": "b", "type": "int64", "shape": ["b_0"] }])
    );
    folder.run(&format!("{RUN} {bounded}")).succeeds();
    assert_eq!(*folder.output().1.to_f32(), [0.0, -1.0, -3.0]);
    let exceeded = folder.run(&format!("{RUN} --fallback --dim b_0=0:1:1 --min-segment-size 1"));
    assert!(exceeded.status == Some(1) && exceeded.stderr.contains("must be from 0 to 1"));
    folder
        .run(&format!("{RUN} --fallback --dim nothing=4"))
        .fails_with("--dim: the model has no dimension `nothing`");
}

#[test]
fn without_onnx_runtime_the_error_says_how_to_get_it() {
    let folder = Folder::with(&data_dependent());
    folder.input("x", &floats(&[0.0; 4]));
    let without = |arguments: &str| {
        Finished::of(
            folder
                .command(arguments)
                .env("VIRTUAL_ENV", folder.path("none"))
                .env_remove("TRTFORGE_LIBRARY_PATH"),
        )
    };
    without(&format!("{RUN} --fallback")).fails_with("pip install 'onnxruntime");
    assert_eq!(without("check model.onnx").status, Some(3));
}

#[test]
fn nodes_stay_out_by_name_operator_family_and_cost() {
    let nodes = ["a = MatMul x w", "b = Softmax a", "c = Neg b", "d = Softmax c", "y = MatMul d w"];
    let model =
        Onnx::new("64 256", &nodes).constant("w", sample_tensor(DType::Float32, &[256, 256], 0));
    let folder = Folder::with(&model);
    let segments = |options: &str| -> serde_json::Value {
        let report =
            folder.run(&format!("check model.onnx --json --fallback {options}")).succeeds().json();
        report["split"]["segments"]
            .as_array()
            .unwrap()
            .iter()
            .map(|segment| segment["nodes"].clone())
            .collect()
    };
    assert_eq!(segments("--keep-out-node c"), json!([["a", "b"], ["d", "y"]]));
    assert_eq!(segments("--keep-out-op Softmax"), json!([["a"], ["y"]]));
    assert_eq!(
        segments("--keep-out-op Normalization --min-segment-size 1"),
        json!([["a"], ["c"], ["y"]])
    );
    assert_eq!(segments("--keep-out-node b --min-segment-size 2"), json!([["c", "d", "y"]]));
    folder.run("check model.onnx --fallback --keep-out-node e").fails_with("no node `e`");
    folder
        .run("check model.onnx --fallback --keep-out-op Sofmax")
        .fails_with("`Sofmax` is no operator");
}

#[test]
fn fallback_hides_no_invalid_node() {
    let model = Onnx::new("4", &["y = Add x w"]).constant("w", floats(&[1.0; 3]));
    Folder::with(&model).run("check model.onnx --fallback").fails_with("invalid at node `y`");
}

#[test]
fn names_stay_text_in_the_page() {
    let name = "</script><!--<img/src=x/onerror=alert(1)>DATA";
    let mut model = Onnx::new("4", &["y = Neg x"]);
    model.graph.node[0].name = name.into();
    let folder = Folder::with(&model);
    folder.run("check model.onnx --html page.html").succeeds();
    let page = String::from_utf8(folder.read("page.html")).unwrap();
    let data = page.split_once(r#"application/json">"#).unwrap().1.split_once('<').unwrap().0;
    assert_eq!(serde_json::from_str::<serde_json::Value>(data).unwrap()["nodes"][0]["name"], name);
}

/// Two int16 segments, whose ports are int32, around an addition that has weights.
fn widened() -> Model {
    let mut model = Onnx::new("600", &["a = Neg x", "b = Add a w", "y = Neg b"])
        .constant("w", Tensor::vector(vec![7; 600]).cast(DType::Int16));
    model.graph.input = vec![crate::support::value("x", DType::Int16, "600")];
    model.try_read().unwrap()
}

const ENGINES: [&[u8]; 2] = [b"\xfftrt first", b"\xfftrt second"];

/// Opens what [`widened`] is saved as, and runs it with a negation for each engine.
fn assert_is_whole(path: &Path) {
    let model = trtforge::read_model(path).unwrap();
    assert_eq!(Artifact::load(path).unwrap().plans(), ENGINES);
    let ports: Vec<Vec<_>> = segment_nodes(&model)
        .map(|node| node.reads().chain(node.writes()).map(|id| &model[id].name).collect())
        .collect();
    assert_eq!(ports, [["x~segment_0", "a~segment_0"], ["b~segment_1", "y~segment_1"]]);
    let negate = |_, inputs: &[Tensor]| {
        assert_eq!(inputs[0].dtype(), DType::Int32);
        Ok(vec![Tensor::vector(inputs[0].to_i64().iter().map(|&value| -value as i32).collect())])
    };
    let filled = |number: i32| [Tensor::vector(vec![number; 600]).cast(DType::Int16)];
    assert_eq!(Executor::new(model.into()).run(&filled(10), &(), negate).unwrap(), filled(3));
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn engines_and_weights_go_beside_a_model_that_would_be_too_large() {
    let (compiled, plans) = (partitioned(&widened(), &[], &["b".into()]), ENGINES.map(Bytes::from));
    let model = stored::with_engines(compiled.raw_partition(), &plans, Provider::Rtx, "1.7");
    let save = |largest| stored::encode(&model, &plans, "my..onnx", largest);
    let whole = save(usize::MAX).unwrap().model.len();
    for (largest, beside) in [(whole, 0), (whole - 1, 3)] {
        let (files, folder) = (save(largest).unwrap(), Folder::new());
        assert!(files.model.len() <= largest && files.beside.len() == beside);
        for (name, parts) in files.beside {
            assert!(!name.contains(".."));
            folder.write(&name, parts.concat());
        }
        assert_is_whole(&folder.write("saved.onnx", files.model));
    }
    assert!(save(100).is_err());
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_stored_model_of_format_1_opens() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/data/fallback-format-1.onnx");
    assert_is_whole(&path);
    let mut newer = trtforge::read_model(&path).unwrap();
    *newer.header.metadata.get_mut("trtforge.format").unwrap() = "99".into();
    assert!(
        stored::read_engines(&mut newer, &path)
            .unwrap_err()
            .to_string()
            .contains("needs a newer trtforge")
    );
}

#[cfg(feature = "tensorrt")]
#[test]
#[ignore = "needs TensorRT and ONNX Runtime; run `cargo xtask test`"]
fn build_writes_a_model_with_engines() {
    let folder = Folder::with(&data_dependent());
    let stdout = folder.run("build model.onnx -o split.onnx --fallback").succeeds().stdout;
    assert!(stdout.contains("2 of the 6 nodes") && stdout.contains("Unique: `values`"), "{stdout}");
    let model = trtforge::read_model(&folder.path("split.onnx")).unwrap();
    let operators: Vec<_> = model.graph.nodes.iter().map(|node| node.kind.to_string()).collect();
    assert_eq!(operators, ["com.microsoft::EPContext", "Cast", "Sqrt", "Unique", "Cast", "Neg"]);
    assert_eq!(&Artifact::load(folder.path("split.onnx")).unwrap().plans()[0][1..4], b"trt");
    folder.input("x", &floats(&[0.0; 4]));
    folder.run(&RUN.replace("model", "split")).fails_with("run only on a GPU");
    assert!(
        folder.run("bench model.onnx --fallback --rounds 1").succeeds().stdout.contains("build")
    );
}

#[cfg(feature = "tensorrt")]
#[test]
#[ignore = "needs TensorRT and ONNX Runtime; run `cargo xtask test`"]
fn a_node_that_the_builder_rejects_is_named_or_moved_out() {
    // The OPT length does not divide into rows of 4, which only the builder minds.
    let model = Onnx::new("n", &["a = Tanh x", "y = Reshape a rows"])
        .constant("rows", Tensor::vector(vec![-1i64, 4]));
    let (folder, build) = (Folder::with(&model), "build model.onnx -o out --dim n=4:6:8");
    let failed = folder.run(build);
    assert!(
        failed.status == Some(1) && failed.stderr.contains("fails at node `y`:"),
        "{}",
        failed.stderr
    );
    let stdout = folder.run(&format!("{build} --fallback")).succeeds().stdout;
    assert!(stdout.contains("builder fails on it") && stdout.contains("Reshape: `y`"), "{stdout}");
}

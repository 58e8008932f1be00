//! The driver, as a Rust program uses it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use trtforge::convert::{Builder, Converter, Op, Registry, register_builtins};
use trtforge::profiler::Schedule;
use trtforge::{
    BenchSettings, Compiler, DType, Device, Error, Precision, Session, Settings, Tensor,
};
use trtforge_formats::encode_npy;
use trtforge_layers::{LayerKind, Network, Release};

use crate::support::{Folder, Onnx, floats, int_attribute, ints_attribute, value, with_dims};

fn negation() -> Onnx {
    Onnx::new("n", &["y = Neg x"])
}

#[test]
fn a_session_outlives_its_model_and_moves_to_another_thread() {
    let mut session: Session = {
        let model = trtforge::parse_model(negation().bytes()).unwrap();
        Compiler::new(with_dims(&["n=1:2:4"]))
            .compile(&model)
            .unwrap()
            .session(Device::Cpu)
            .unwrap()
    };
    let work = move || {
        let settings = BenchSettings { schedule: Schedule::times(3) };
        let timings =
            session.bench(&session.sample_inputs(&Default::default()).unwrap(), &settings).unwrap();
        (session.run(&[floats(&[1.0])]).unwrap(), timings.with_transfers.len())
    };
    assert_eq!(std::thread::spawn(work).join().unwrap(), (vec![floats(&[-1.0])], 3));
}

#[test]
fn settings_are_plain_data() {
    let settings = Settings {
        precision: Precision::Bf16,
        fallback: Some(Default::default()),
        ..with_dims(&["n=1:2:4"])
    };
    assert_eq!(
        serde_json::from_str::<Settings>(&serde_json::to_string(&settings).unwrap()).unwrap(),
        settings
    );
    assert_eq!(
        serde_json::from_str::<Settings>(r#"{"precision": "fp16"}"#).unwrap().precision,
        Precision::Fp16
    );
    assert!(serde_json::from_str::<Settings>(r#"{"precison": "fp16"}"#).is_err());
}

#[test]
fn errors_name_no_option_and_the_command_line_adds_it() {
    let mut double = negation();
    double.graph.input = vec![value("x", DType::Float64, "2")];
    for (model, dims, command, option) in [
        (negation(), &[][..], "build model.onnx -o engine", "--dim n=MIN:OPT:MAX"),
        (negation(), &["m=2"], "check model.onnx --dim m=2", "--dim: no input has"),
        (
            crate::profiles::transform(),
            &["n=4"],
            "build model.onnx -o engine --dim n=4",
            "values with --values",
        ),
        (double, &[], "build model.onnx -o engine", "pass --narrow-float64"),
    ] {
        assert!(!model.try_compile(dims).unwrap_err().to_string().contains("--"));
        let stderr = Folder::with(&model).run(command).stderr;
        assert!(stderr.contains(option), "{stderr}");
    }
    assert!(
        matches!(negation().try_compile(&[]), Err(Error::Unbounded(inputs)) if inputs[0].name == "x")
    );
}

#[test]
fn calibration_converts_once_for_samples_that_fit_the_profile_and_twice_for_any() {
    static CONVERSIONS: AtomicUsize = AtomicUsize::new(0);
    let counting = |op: &Op, b: &Builder| {
        CONVERSIONS.fetch_add(1, Ordering::Relaxed);
        b.mul(op.input(0)?, 3)
    };
    let (registry, folder) = (Arc::new(Registry::default()), Folder::new());
    register_builtins(&registry).unwrap();
    registry.register(Converter::new(["com.example::Counted"], 1.., counting)).unwrap();
    for size in 1..=5 {
        folder.write(&format!("{size}.npy"), encode_npy(&floats(&vec![1.0; size])).unwrap());
    }
    let model = Onnx::new("n", &["y = com.example::Counted x"]).try_read().unwrap();
    for (dims, conversions) in [(&["n=1:2:5"][..], 1), (&[], 2)] {
        let mut settings = Settings { precision: Precision::Fp16, ..with_dims(dims) };
        settings.calibration = Some(folder.path(""));
        Compiler::new(settings)
            .converters(registry.clone())
            .compile_for(&model, &[floats(&[0.0])])
            .unwrap();
        assert_eq!(CONVERSIONS.swap(0, Ordering::Relaxed), conversions);
    }
}

#[test]
fn a_workaround_that_costs_time_is_for_the_release_that_needs_it() {
    let model = Onnx::new("1 1 4 4", &["y = ConvTranspose x w"])
        .attribute(0, ints_attribute("strides", &[2, 2]))
        .attribute(0, ints_attribute("dilations", &[2, 2]))
        .constant("w", floats(&[1.0, 2.0, 3.0, 4.0]).reshaped(&[1, 1, 2, 2]));
    let [rtx, enterprise] = [Release::Rtx1_7, Release::Enterprise11].map(|release| {
        let mut settings = Settings::default();
        settings.target.release = release;
        model.compile_by(&Compiler::new(settings)).unwrap()
    });
    let has_both = |network: &Network| {
        let is_both = |kind: &LayerKind| matches!(kind, LayerKind::Deconvolution(layer) if layer.window.stride[0] * layer.window.dilation[0] == 4);
        network.layers.iter().any(|layer| is_both(&layer.kind))
    };
    assert!(!has_both(&rtx.network) && has_both(&enterprise.network));
    let inputs = rtx.profiles.span.samples();
    assert_eq!(rtx.run_on_cpu(&inputs).unwrap(), enterprise.run_on_cpu(&inputs).unwrap());
}

#[test]
fn the_verifier_finds_what_a_faulty_rewrite_leaves() {
    let model = Onnx::new("2", &["a = Cast x", "b = Neg a", "y = Add a b"])
        .attribute(0, int_attribute("to", 10));
    let whole = model.compile(&[]).network;
    type Plant = fn(&mut Network);
    let faults: [(Plant, &str); 5] = [
        (|network| network.layers.swap(0, 1), "nothing before it computes its input 0"),
        (|network| network.layers[2].inputs[0] = Some(network.inputs[0].tensor), "different types"),
        (|network| network.tensors[2].shape[0] = 3.into(), "the rules give float16[2]"),
        (|network| network.layers.push(network.layers[2].clone()), "computed twice"),
        (|network| network.outputs[0].name = "x".into(), "another one has its name"),
    ];
    for (fault, words) in faults {
        let mut network = whole.clone();
        fault(&mut network);
        let error = trtforge_passes::recognise(&mut network, false).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn another_type_is_taken_only_if_no_value_is_lost() {
    let run = |dtype: DType, given: Tensor| {
        let mut model = Onnx::new("", &["y = Identity x"]);
        model.graph.input = vec![value("x", dtype, "2")];
        model
            .compile(&[])
            .run_on_cpu(&[given])
            .map(|outputs| outputs[0].to_f64().into_owned())
            .map_err(|error| error.to_string())
    };
    let (integers, doubles) =
        (|a: i64| Tensor::vector(vec![a, 0]), |a: f64| Tensor::vector(vec![a, 0.0]));
    assert_eq!(run(DType::Int8, integers(-128)), Ok(vec![-128.0, 0.0]));
    assert_eq!(run(DType::Bool, integers(1)), Ok(vec![1.0, 0.0]));
    assert_eq!(run(DType::Float32, doubles(f64::NEG_INFINITY)), Ok(vec![f64::NEG_INFINITY, 0.0]));
    for (dtype, given, cause) in [
        (DType::Int32, integers(1 << 31), "holds 2147483648, which does not fit the model's int32"),
        (DType::UInt64, integers(-1), "holds -1"),
        (DType::Int64, integers(-1).cast(DType::UInt64), "holds 18446744073709551615"),
        (DType::Bool, integers(2), "holds 2"),
        (DType::Float16, doubles(1e5), "holds 1e5"),
        (DType::Int64, doubles(1.0), "is float64, and the model takes int64"),
    ] {
        let error = run(dtype, given).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

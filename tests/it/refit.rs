//! Engines without weights, and other weights for them.

use std::path::Path;

use serde_json::{Map, json};
use trtforge::{
    Artifact, Compiled, Compiler, DType, Device, Error, Lora, Precision, Refit, Settings, Tensor,
    WeightStorage, Weights,
};

use crate::support::{Folder, Onnx, floats, with_dims};

pub fn matrix(values: [f32; 4]) -> Tensor {
    Tensor::new(&[2, 2], values.to_vec())
}

/// `y = (x · weight + bias) · gain`. A plain build drops such a bias and such a gain.
pub fn layer_with(weight: [f32; 4]) -> Onnx {
    Onnx::new("1 2", &["a = MatMul x fc.weight", "b = Add a fc.bias", "y = Mul b norm.weight"])
        .constant("fc.weight", matrix(weight))
        .constant("fc.bias", floats(&[0.0, 0.0]))
        .constant("norm.weight", floats(&[1.0, 1.0]))
}

pub fn layer() -> Onnx {
    layer_with([1.0, 2.0, 3.0, 4.0])
}

pub fn row(values: [f32; 2]) -> Tensor {
    Tensor::new(&[1, 2], values.to_vec())
}

pub fn safetensors(tensors: &[(&str, Tensor)]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (name, tensor) in tensors {
        let offsets = [data.len(), data.len() + tensor.size()];
        let entry = json!({"dtype": "F32", "shape": tensor.shape(), "data_offsets": offsets});
        header.insert((*name).into(), entry);
        data.extend_from_slice(tensor.bytes());
    }
    let header = serde_json::to_vec(&header).unwrap();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

/// Its change of `fc.weight` is `[[1, 0], [2, 0]]`.
fn adapter(layer: &str) -> [(String, Tensor); 2] {
    [
        (format!("{layer}.lora_A.weight"), row([1.0, 0.0])),
        (format!("{layer}.lora_B.weight"), Tensor::new(&[2, 1], vec![1f32, 2.0])),
    ]
}

fn refittable(model: &Onnx, precision: Precision) -> Compiled {
    let settings = Settings { weights: WeightStorage::Refittable, precision, ..with_dims(&[]) };
    Compiler::new(settings).compile(&model.try_read().unwrap()).unwrap()
}

fn named(tensors: &[(&str, Tensor)]) -> Refit {
    let tensors = tensors.iter().map(|(name, tensor)| (name.to_string(), tensor.clone()));
    Refit { weights: Some(Weights::Named(tensors.collect(), Vec::new())), loras: Vec::new() }
}

fn merging(lora: Lora) -> Refit {
    Refit { weights: None, loras: vec![lora] }
}

/// For an input of ones.
fn result(compiled: &Compiled) -> Tensor {
    compiled.session(Device::Cpu).unwrap().run(&[row([1.0, 1.0])]).unwrap().remove(0)
}

#[track_caller]
fn assert_refused(compiled: &Compiled, refit: &Refit, cause: &str) {
    match compiled.refit(refit).map(drop) {
        Err(Error::Refit(problem)) => assert!(problem.contains(cause), "{problem}"),
        other => panic!("{other:?}"),
    }
}

#[test]
fn zeros_and_ones_can_change() {
    let first = refittable(&layer(), Precision::Fp32);
    let change = named(&[("fc.bias", floats(&[1.0, 2.0])), ("norm.weight", floats(&[2.0, 3.0]))]);
    assert_eq!(result(&first.refit(&change).unwrap()), row([10.0, 24.0]));
    assert_eq!(result(&first), row([4.0, 6.0]));
}

#[test]
fn equal_weights_can_part() {
    let model = Onnx::new("1 2", &["a = MatMul x q", "b = MatMul x k", "y = Sub a b"])
        .constant("q", matrix([1.0; 4]))
        .constant("k", matrix([1.0; 4]));
    let refitted = refittable(&model, Precision::Fp32).refit(&named(&[("q", matrix([2.0; 4]))]));
    assert_eq!(result(&refitted.unwrap()), row([2.0, 2.0]));
}

#[test]
fn a_lora_replaces_the_last_one_and_outlives_no_other() {
    let lora = |scale| merging(Lora::new(adapter("unet.fc").into(), scale));
    let once = refittable(&layer(), Precision::Fp32).refit(&lora(1.0)).unwrap();
    assert_eq!(result(&once), row([7.0, 6.0]));
    assert_eq!(result(&once.refit(&lora(-2.0)).unwrap()), row([-2.0, 6.0]));
    assert_eq!(result(&once.refit(&Refit::default()).unwrap()), row([4.0, 6.0]));
    let biased = once.refit(&named(&[("fc.bias", floats(&[1.0, 1.0]))])).unwrap();
    assert_eq!(result(&biased), row([5.0, 7.0]));
    assert_eq!(result(&biased.refit(&lora(1.0)).unwrap()), row([8.0, 7.0]));
}

#[test]
fn pefts_folder_brings_its_alpha() {
    let (folder, compiled) = (Folder::new(), refittable(&layer(), Precision::Fp32));
    let tensors = adapter("base_model.model.fc");
    let tensors = tensors.each_ref().map(|(name, tensor)| (name.as_str(), tensor.clone()));
    folder.write("lora/adapter_model.safetensors", safetensors(&tensors));
    for (config, first) in [
        (r#"{"lora_alpha": 2}"#, 10.0),
        ("\u{feff}{\"lora_alpha\": 2,\r\n\"alpha_pattern\": {\"f.\": 4}}", 16.0),
    ] {
        folder.write("lora/adapter_config.json", config);
        let refit = merging(Lora::read(folder.path("lora"), 1.0).unwrap());
        assert_eq!(result(&compiled.refit(&refit).unwrap()), row([first, 6.0]));
    }
}

#[test]
fn what_does_not_fit_is_refused_by_name() {
    let compiled = refittable(&layer(), Precision::Fp32);
    let other = Onnx::new("1 2", &["y = Relu x"]).try_read().unwrap();
    let [down, _] = adapter("fc");
    let dora = ("fc.lora_magnitude_vector".into(), floats(&[1.0, 1.0]));
    for (refit, cause) in [
        (named(&[("bert.fc.bias", floats(&[1.0, 1.0]))]), "`bert.fc.bias`; it has `fc.bias`"),
        (named(&[("fc.bias", floats(&[1.0]))]), "`fc.bias` is float32[1]"),
        (Refit { weights: Some(Weights::Model(other.into())), loras: Vec::new() }, "another graph"),
        (merging(Lora::new(adapter("conv").into(), 1.0)), "adapts `conv`"),
        (merging(Lora::new([down].into(), 1.0)), "lacks one of its two"),
        (merging(Lora::new([dora].into(), 1.0)), "no tensor of a plain LoRA"),
    ] {
        assert_refused(&compiled, &refit, cause);
    }
    let plain = Compiler::new(with_dims(&[])).compile(&layer().try_read().unwrap()).unwrap();
    assert!(matches!(plain.refit(&Refit::default()), Err(Error::NotRefittable)));
}

#[test]
fn weights_beyond_the_engines_types_need_a_build() {
    let compiled = refittable(&layer(), Precision::Fp16);
    let refitted = compiled.refit(&named(&[("fc.weight", matrix([2.0; 4]))])).unwrap();
    assert_eq!(result(&refitted), row([4.0, 4.0]));
    assert_refused(&compiled, &named(&[("fc.weight", matrix([1e6; 4]))]), "build anew");
}

#[test]
fn quantized_weights_are_quantized_again() {
    let weight = |seed| trtforge::internals::sample_tensor(DType::Float32, &[128, 128], seed);
    let model = |seed| Onnx::new("1 128", &["y = MatMul x w"]).constant("w", weight(seed));
    let [first, fresh] = [1, 2].map(|seed| refittable(&model(seed), Precision::Int4));
    let refitted = first.refit(&named(&[("w", weight(2))])).unwrap();
    let codes = |compiled: &Compiled| {
        let weights = compiled.segments()[0].network.weights();
        Vec::from_iter(weights.filter(|weight| weight.dtype() == DType::Int4).map(Tensor::made))
    };
    assert!(codes(&refitted) == codes(&fresh) && codes(&refitted) != codes(&first));
}

#[test]
fn calibrated_layers_keep_their_types_and_get_new_scales() {
    let random =
        |shape: &[usize], seed| trtforge::internals::sample_tensor(DType::Float32, shape, seed);
    let model = Onnx::new("8 64", &["a = MatMul x w", "b = Relu a", "y = MatMul b v"])
        .constant("w", random(&[64, 64], 1))
        .constant("v", random(&[64, 64], 2));
    let folder = Folder::new();
    for seed in 0..8 {
        let sample = trtforge_formats::onnx::encode_tensor("x", &random(&[8, 64], 10 + seed));
        folder.write(&format!("samples/{seed}/input_0.pb"), sample);
    }
    let tripled = random(&[64, 64], 3).to_f32().iter().map(|x| 3.0 * x).collect();
    let change = named(&[("w", Tensor::from_f32(DType::Float32, &[64, 64], tripled))]);
    for precision in [Precision::Int8, Precision::Fp8] {
        let (weights, calibration) = (WeightStorage::Refittable, Some(folder.path("samples")));
        let compiler =
            Compiler::new(Settings { weights, precision, calibration, ..with_dims(&[]) });
        let refitted =
            compiler.compile(&model.try_read().unwrap()).unwrap().refit(&change).unwrap();
        let run = |compiled: Compiled| {
            compiled.session(Device::Cpu).unwrap().run(&[random(&[8, 64], 10)]).unwrap()[0]
                .to_f32()
                .to_vec()
        };
        let (actual, exact) =
            (run(refitted), run(refittable(&model, Precision::Fp32).refit(&change).unwrap()));
        let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>();
        let error = squares(&mut actual.iter().zip(&exact).map(|(a, b)| a - b))
            / squares(&mut exact.iter().copied());
        assert!((1e-3..0.1).contains(&error.sqrt()), "{precision}: {}", error.sqrt());
    }
}

#[test]
fn a_session_takes_other_weights_and_gives_back_its_own() {
    let first = refittable(&layer(), Precision::Fp32);
    let second = first.refit(&named(&[("fc.weight", matrix([2.0; 4]))])).unwrap();
    let mut session = first.session(Device::Cpu).unwrap();
    let earlier = session.refit(&second).unwrap();
    assert_eq!(session.run(&[row([1.0, 1.0])]).unwrap(), [row([4.0, 4.0])]);
    assert_eq!(result(&earlier), row([4.0, 6.0]));
}

#[test]
fn a_stored_engine_of_format_3_opens() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/data/stripped-format-3/engine");
    let artifact = Artifact::load(path).unwrap();
    let compiled = artifact.compiled().unwrap().unwrap();
    assert_eq!(artifact.plans(), [&b"ftrt\xff plan"[..]]);
    assert_eq!(result(compiled), row([4.0, 6.0]));
    let refitted = compiled.refit(&named(&[("fc.bias", floats(&[1.0, 2.0]))])).unwrap();
    assert_eq!(result(&refitted), row([5.0, 8.0]));
}

#[cfg(feature = "tensorrt")]
mod commands {
    use super::*;

    fn built(option: &str) -> Folder {
        let folder = Folder::with(&layer());
        folder.input("x", &row([1.0, 1.0]));
        folder.run(&format!("build model.onnx {option} -o engine")).succeeds();
        folder
    }

    fn run(folder: &Folder, engine: &str) -> crate::support::Finished {
        folder.run(&format!("run {engine} --device cpu --inputs in --outputs out"))
    }

    #[test]
    #[ignore = "needs TensorRT-RTX; run `cargo xtask test`"]
    fn a_stripped_plan_holds_no_weights_and_serves_other_checkpoints() {
        let model = |seed| {
            let weight = trtforge::internals::sample_tensor(DType::Float32, &[1024, 1024], seed);
            Onnx::new("1 1024", &["y = MatMul x w"]).constant("w", weight)
        };
        let folder = Folder::with(&model(1));
        folder.run("build model.onnx --strip-weights -o engine").succeeds();
        assert!(folder.read("engine").len() < 1 << 20);
        folder.write("other.onnx", model(2).bytes());
        let second = folder.run("build other.onnx --strip-weights -o other").succeeds();
        assert!(second.stdout.contains("cache"), "{}", second.stdout);
        folder.run("verify other").succeeds();
        folder.run("refit engine --weights other.onnx -o new").fails_with("--refittable");
    }

    #[test]
    #[ignore = "needs TensorRT-RTX; run `cargo xtask test`"]
    fn a_refitted_decoder_keeps_its_tokenizer() {
        let folder = Folder::new();
        crate::generate::write_chat_model(&folder);
        folder.write("text", "w1 w2 w3 w4 w5 w6 w7 w8 w9 w1 w3 w5");
        folder.write("other.onnx", folder.read("chat/model.onnx"));
        let options = "--context 24 --precision fp16 --calibrate text --refittable";
        folder.run(&format!("build chat {options} -o engine")).succeeds();
        folder.run("refit engine --weights other.onnx -o second").succeeds();
        std::fs::remove_dir_all(folder.path("chat")).unwrap();
        folder.run("refit second --weights other.onnx -o third").succeeds();
        let request = "--raw --prompt w7 --max-new-tokens 12 --json";
        let result = folder.run(&format!("generate third {request}")).succeeds().json();
        assert_eq!(result["tokens"], json!(crate::generate::expected()));
    }

    #[test]
    #[ignore = "needs TensorRT-RTX; run `cargo xtask test`"]
    fn loading_needs_the_very_model() {
        let folder = built("--strip-weights");
        std::fs::create_dir(folder.path("moved")).unwrap();
        let relocate = |name| std::fs::rename(folder.path(name), folder.path("moved").join(name));
        relocate("engine").unwrap();
        run(&folder, "moved/engine").fails_with("takes its weights from this model");
        relocate("model.onnx").unwrap();
        run(&folder, "moved/engine").succeeds();
        assert_eq!(folder.output().1, row([4.0, 6.0]));
        folder.write("moved/model.onnx", layer_with([2.0; 4]).bytes());
        run(&folder, "moved/engine").fails_with("its hash is not");
    }

    #[test]
    #[ignore = "needs TensorRT-RTX; run `cargo xtask test`"]
    fn refit_writes_an_engine_and_overwrites_no_input() {
        let folder = built("--refittable");
        folder.write("other.onnx", layer_with([2.0; 4]).bytes());
        folder.write("bias.safetensors", safetensors(&[("fc.bias", floats(&[1.0, 2.0]))]));
        folder.run("refit engine --weights other.onnx -o second").succeeds();
        folder.run("refit second --weights bias.safetensors -o third").succeeds();
        folder.run("refit engine --weights other.onnx -o model.onnx").ends_with_error("model.onnx");
        std::fs::remove_file(folder.path("bias.safetensors")).unwrap();
        for (engine, y) in [("engine", [4.0, 6.0]), ("second", [4.0, 4.0]), ("third", [5.0, 6.0])] {
            run(&folder, engine).succeeds();
            assert_eq!(folder.output().1, row(y));
        }
        folder.run("verify third").succeeds();
        folder.write("cut.safetensors", [9, 0, 0]);
        folder.run("refit engine --weights cut.safetensors -o new").fails_with("no whole");
    }
}

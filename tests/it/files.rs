//! No output replaces an input or another output, and files are judged by their content.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use trtforge::{Compiler, Device, Tensor};
use trtforge_formats::onnx::{encode_tensor, proto};
use trtforge_formats::{encode_npy, encode_npz};

use crate::support::{BINARY, Finished, Folder, Onnx, RUN, files_under, floats};

/// `y = x * 2`, with the 2s in `weights.bin`.
fn folder() -> Folder {
    let mut model = Onnx::new("2", &["y = Mul x w"]).constant("w", floats(&[2.0, 2.0]));
    let weights = &mut model.graph.initializer[0];
    weights.external_data =
        vec![proto::Entry { key: "location".into(), value: "weights.bin".into() }];
    (weights.is_external, weights.raw_data) = (true, None);
    let folder = Folder::with(&model);
    folder.write("weights.bin", floats(&[2.0, 2.0]).bytes());
    folder.input("x", &floats(&[1.0, 3.0]));
    folder
}

fn shell(folder: &Folder, script: &str) -> Finished {
    Finished::of(folder.command_of("sh", "-c").arg(script).arg(BINARY))
}

#[test]
fn no_output_replaces_a_file_that_is_read_by_any_path_even_after_an_error() {
    let folder = folder();
    folder.write("in/output_0.pb", encode_tensor("y", &floats(&[2.0, 6.0])));
    folder.write("samples/a.npz", encode_npz([("x", &floats(&[1.0, 1.0]))]).unwrap());
    folder.write("baseline.json", include_str!("data/baseline-format-1.json"));
    symlink("weights.bin", folder.path("link")).unwrap();
    fs::hard_link(folder.path("weights.bin"), folder.path("hard")).unwrap();
    let inputs = [
        "model.onnx",
        "weights.bin",
        "in/input_0.pb",
        "in/output_0.pb",
        "samples/a.npz",
        "baseline.json",
    ];
    let before = inputs.map(|name| folder.read(name));
    for command in [
        "check model.onnx --html in/../weights.bin",
        "check model.onnx --trace link",
        "check model.onnx --trace hard",
        "check model.onnx --precision fp16 --calibrate samples --html samples/a.npz",
        "build model.onnx -o engine --report link",
        "run model.onnx --device cpu --inputs in --outputs in",
        "run model.onnx --device cpu --inputs in --outputs out --runtime-cache weights.bin",
        "verify model.onnx --inputs in --trace in/output_0.pb",
        "bench model.onnx --baseline baseline.json --json ./baseline.json",
        "bench model.onnx --json weights.bin",
        "exec --onnx=model.onnx --skipInference --saveEngine=link",
    ] {
        folder.run(command).fails_with("being read");
    }
    // These fail before the model's files are known.
    for command in [
        "check model.onnx --signature s",
        "check model.onnx --target default,sm80",
        "check missing.onnx",
    ] {
        assert_eq!(folder.run(&format!("{command} --trace weights.bin")).status, Some(1));
    }
    assert_eq!(inputs.map(|name| folder.read(name)), before);
}

#[test]
fn outputs_are_checked_against_each_other_before_the_work() {
    let folder = folder();
    folder.write("earlier", "kept");
    symlink("page", folder.path("link")).unwrap();
    for (command, cause) in [
        ("check model.onnx --html earlier --trace ./earlier", "the same file"),
        ("check model.onnx --html page --trace link", "the same file"),
        (&format!("{RUN} --trace out/output_0.pb"), "the same file"),
        (&format!("{RUN} --trace out"), "the same file"),
        ("run model.onnx --device cpu --inputs in --outputs earlier/out", "a folder is needed"),
        ("verify model.onnx --repro repro --trace repro/model.onnx", "is another output"),
        ("check model.onnx --html new/", "a file is needed"),
        ("check model.onnx --trace in", "a file is needed"),
        ("bench model.onnx --json missing/results.json", "cannot write missing/results.json"),
    ] {
        let finished = folder.run(command);
        finished.fails_with(cause);
        assert_eq!(finished.stdout, "");
    }
    assert!(["page", "out", "new", "repro"].iter().all(|name| !folder.path(name).exists()));
    assert_eq!(folder.read("earlier"), b"kept");
    folder.run(&format!("{RUN} --trace out/trace.json")).succeeds();
}

#[test]
fn devices_and_pipes_are_written_to() {
    let folder = folder();
    folder.run("check model.onnx --html /dev/null --trace /dev/null").succeeds();
    shell(
        &folder,
        "mkfifo pipe; cat pipe > copy & \"$0\" check model.onnx --html pipe; wait; test -p pipe",
    )
    .succeeds();
    assert!(folder.read("copy").ends_with(b"</html>\n"));
    folder.write("log", "earlier\n");
    shell(&folder, "{ \"$0\" check model.onnx --trace /dev/stdout; echo later; } >> log")
        .succeeds();
    let log = String::from_utf8(folder.read("log")).unwrap();
    let trace = log.strip_prefix("earlier\n").unwrap().strip_suffix("later\n").unwrap();
    assert!(serde_json::from_str::<serde_json::Value>(trace).unwrap()["traceEvents"].is_array());
}

#[test]
fn a_dangling_link_gets_its_target_with_the_usual_permissions() {
    let folder = folder();
    symlink("v2.html", folder.path("latest")).unwrap();
    shell(&folder, "umask 022; \"$0\" check model.onnx --html latest").succeeds();
    assert!(folder.path("latest").is_symlink());
    assert_eq!(folder.path("v2.html").metadata().unwrap().mode() & 0o777, 0o644);
}

#[test]
fn earlier_outputs_are_named_and_kept() {
    let folder = folder();
    folder.write("out/output_1.pb", "earlier");
    assert!(
        folder.run(RUN).succeeds().stderr.contains("`output_1.pb`, which this run did not write")
    );
    assert_eq!(folder.read("out/output_1.pb"), b"earlier");
}

#[test]
fn a_model_and_its_data_may_be_links_into_one_folder() {
    let (real, farm, other) = (folder(), Folder::new(), folder());
    symlink(real.path("model.onnx"), farm.path("model.onnx")).unwrap();
    symlink(other.path("weights.bin"), farm.path("weights.bin")).unwrap();
    farm.run("check model.onnx").fails_with("outside the model's folder");
    fs::remove_file(farm.path("weights.bin")).unwrap();
    symlink(real.path("weights.bin"), farm.path("weights.bin")).unwrap();
    farm.run("check model.onnx").succeeds();
}

#[test]
fn weights_that_change_after_reading_are_an_error_and_no_result() {
    for contents in [floats(&[7.0, 7.0, 7.0]).bytes().to_vec(), Vec::new()] {
        let (folder, inputs) = (folder(), [floats(&[1.0, 3.0])]);
        let model = trtforge::read_model(&folder.path("model.onnx")).unwrap();
        let mut session =
            Compiler::default().compile(&model).unwrap().session(Device::Cpu).unwrap();
        assert_eq!(session.run(&inputs).unwrap(), [floats(&[2.0, 6.0])]);
        folder.write("weights.bin", contents);
        assert!(
            session.run(&inputs).unwrap_err().to_string().contains("weights.bin: the file changed")
        );
        assert!(Compiler::default().compile(&model).is_err());
    }
}

#[test]
#[cfg(feature = "tensorrt")]
#[ignore = "needs TensorRT; run `cargo xtask test`"]
fn weights_that_change_during_the_build_reach_neither_the_output_nor_the_cache() {
    struct Overwriter(std::path::PathBuf, Vec<u8>);
    impl trtforge::Observer for Overwriter {
        fn progress(&self, progress: trtforge::Progress) {
            if let trtforge::Progress::Started = progress {
                fs::write(&self.0, &self.1).unwrap();
            }
        }
    }
    for contents in [floats(&[7.0, 7.0]).bytes().to_vec(), Vec::new()] {
        let folder = folder();
        let cache =
            trtforge::CacheSettings { folder: Some(folder.path("cache")), ..Default::default() };
        let compiler = Compiler::new(trtforge::Settings { cache, ..Default::default() })
            .observer(std::sync::Arc::new(Overwriter(folder.path("weights.bin"), contents)));
        let compiled =
            compiler.compile(&trtforge::read_model(&folder.path("model.onnx")).unwrap()).unwrap();
        let error = compiled.build_to(&folder.path("engine")).unwrap_err();
        assert!(error.to_string().contains("the file changed"), "{error}");
        assert!(
            !folder.path("engine").exists()
                && folder.path("cache").read_dir().unwrap().count() == 0
        );
    }
}

#[test]
fn content_decides_what_a_file_is() {
    let (folder, model) = (Folder::new(), Onnx::new("2", &["y = Neg x"]).bytes());
    for name in [
        "model.pb",
        "saved_model.pb",
        "MODEL",
        "model.meta",
        "model.ckpt",
        "model.pbtxt",
        "model.ort",
    ] {
        folder.write(name, &model);
        folder.run(&format!("check {name}")).succeeds();
    }
    let cases = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tensorflow/cases");
    fs::copy(cases.join("unary/model.pb"), folder.path("frozen.onnx")).unwrap();
    folder.run("check frozen.onnx").succeeds();
    let archive = |member: &str| encode_npz([(member, &floats(&[]))]).unwrap();
    let renamed = |from: &str, to: &str| {
        let mut bytes = archive(from);
        let name = format!("{from}.npy");
        let places: Vec<_> =
            (0..bytes.len()).filter(|&at| bytes[at..].starts_with(name.as_bytes())).collect();
        places.into_iter().for_each(|at| bytes[at..][..to.len()].copy_from_slice(to.as_bytes()));
        bytes
    };
    for (contents, cause) in [
        (b"\x14\0\0\0ORTM".to_vec(), "give the ONNX file that it was made from"),
        (b"\x80\x02\x8a\x0a".to_vec(), "torch.onnx.export"),
        (renamed("m/data", "m/data.pkl"), "this is a PyTorch file"),
        (renamed("model.weight", "model.weights.h5"), "model.export"),
        (b"\x02\0\0\0\0\0\0\0{}".to_vec(), "safetensors"),
        (archive("x"), "NumPy archive"),
    ] {
        folder.write("model.onnx", contents);
        folder.run("check model.onnx").fails_with(cause);
    }
    folder.write("model.onnx", model);
    folder.write("tensor.bin", encode_npy(&Tensor::vector(vec![1f64, 2.0])).unwrap());
    folder.run(&RUN.replace("inputs in", "inputs tensor.bin")).succeeds();
    assert_eq!(folder.output().1, floats(&[-1.0, -2.0]));
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn onnx_runtime_stores_no_telemetry_and_gets_no_temporary_file() {
    let folder = folder();
    let mut command = folder.command(&format!("{RUN} --fallback --keep-out-op Mul"));
    command
        .env_remove("ORT_DISABLE_TELEMETRY")
        .env("HOME", folder.path("home"))
        .env("TMPDIR", folder.path("missing"));
    Finished::of(&mut command).succeeds();
    assert_eq!(folder.output().1, floats(&[2.0, 6.0]));
    assert!(!folder.path("cache").exists() && !folder.path("home").exists());
}

#[test]
fn a_limit_on_file_sizes_is_an_error_that_leaves_nothing() {
    let weights = Tensor::vector(vec![2f32; 10_000]);
    let folder = Folder::with(&Onnx::new("10000", &["y = Pow w x"]).constant("w", weights));
    shell(&folder, "ulimit -f 8; exec \"$0\" export model.onnx -o out").fails_with("too large");
    assert_eq!(files_under(&folder.path("")), [folder.path("model.onnx")]);
}

#[test]
fn a_repository_is_claimed_like_any_output() {
    let folder = folder();
    let triton = "triton model.onnx -o repository --device cpu";
    folder.run(triton).succeeds();
    let before = folder.read("repository/model/config.pbtxt");
    assert_eq!(
        folder.run(&format!("{triton} --trace repository/model/config.pbtxt")).status,
        Some(1)
    );
    assert!(folder.read("repository/model/config.pbtxt") == before);
}

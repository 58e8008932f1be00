//! The commands on a GPU, with the transformer of the set `race` as one engine and as several.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use libtest_mimic::Trial;
use serde_json::Value;
use tempfile::TempDir;
use trtforge_formats::onnx::read_tensor;

use super::{GPU_TOLERANCE, is_stand_in, prefix};
use crate::case::compare;
use crate::trial;

const RANGES: &str = "--dim batch=1:1:2 --dim sequence=8:16:16";
const SPLIT: &str = "--fallback --keep-out-op Softmax --min-segment-size 1";
const DATA: &str = "case/test_data_set_0";

/// A folder with the case, and the options that make the model whole or split.
struct Workplace {
    folder: TempDir,
    options: String,
}

type Check = fn(&Workplace) -> Result<()>;

pub fn trials(root: &Path) -> Vec<Trial> {
    let checks: [(&str, Check); 6] = [
        ("run", run),
        ("steps", steps),
        ("verify", verify),
        ("verify_16_bits", verify_16_bits),
        ("bench", bench),
        ("exec", exec),
    ];
    let of_form = |(form, options): (&'static str, &'static str)| {
        checks.map(|(name, check)| {
            let case = root.join("race/transformer");
            trial(format!("{}commands::{name}::{form}", prefix()), move || {
                let target = std::env::var("TRTFORGE_TARGET").unwrap_or("current".into());
                let (folder, options) =
                    (tempfile::tempdir()?, format!("{RANGES} --target {target} {options}"));
                std::os::unix::fs::symlink(case.canonicalize()?, folder.path().join("case"))?;
                check(&Workplace { folder, options })
            })
        })
    };
    [("whole", ""), ("split", SPLIT)].into_iter().flat_map(of_form).collect()
}

impl Workplace {
    /// Returns what the command printed, on stdout and then on stderr.
    fn trtforge(&self, arguments: &str) -> Result<String> {
        let binary =
            std::env::var("TRTFORGE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_trtforge").into());
        let mut command = Command::new(binary);
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.folder)
            .env("XDG_CACHE_HOME", self.folder.path());
        let output = command.output()?;
        let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(output.status.success(), "{arguments}: {printed}");
        Ok(printed)
    }

    fn on_model(&self, command: &str) -> Result<String> {
        self.trtforge(&format!("{command} case/model.onnx {}", self.options))
    }

    fn json(&self, name: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&std::fs::read(self.folder.path().join(name))?)?)
    }

    fn check_output(&self) -> Result<()> {
        let [actual, expected] = ["out", DATA]
            .map(|place| read_tensor(&self.folder.path().join(place).join("output_0.pb")));
        compare(&actual?.1, &expected?.1, GPU_TOLERANCE)
    }
}

fn run(place: &Workplace) -> Result<()> {
    let command = format!("run --device gpu --inputs {DATA} --outputs out --runtime-cache kernels");
    place.on_model(&command)?;
    place.check_output()?;
    place.on_model("build -o built")?;
    std::fs::remove_dir_all(place.folder.path().join("out"))?;
    let printed = place.trtforge(&format!("{command} built"))?;
    let is_kept = place.folder.path().join("kernels").exists() && !printed.contains("kernels");
    ensure!(
        is_kept || printed.contains("TensorRT 11"),
        "the runtime cache is not reused: {printed}"
    );
    place.check_output()
}

/// The step is known only to the engine, once that is saved.
fn steps(place: &Workplace) -> Result<()> {
    let run_within = |range: &str| {
        let options = place.options.replace("8:16:16", range);
        place.trtforge(&format!("build case/model.onnx {options} -o built"))?;
        place.trtforge(&format!("run built --device gpu --inputs {DATA} --outputs out"))
    };
    run_within("8:16:24:8")?;
    place.check_output()?;
    let refusal = run_within("5:11:23:6").err().map(|error| error.to_string());
    ensure!(refusal.as_ref().is_some_and(|text| text.contains("in steps of 6")), "{refusal:?}");
    Ok(())
}

fn verify(place: &Workplace) -> Result<()> {
    place.on_model("verify --device gpu --runtime-cache kernels").map(drop)
}

fn verify_16_bits(place: &Workplace) -> Result<()> {
    place.on_model("verify --device gpu --precision fp16")?;
    // Turing has no bfloat16.
    if trtforge::cuda::Driver::load()?.gpus()?[0].compute_capability.0 >= 8 {
        place.on_model("verify --device gpu --precision bf16")?;
    }
    Ok(())
}

fn bench(place: &Workplace) -> Result<()> {
    let command = "bench --json results.json --rounds 1 --iterations 5 --warm-up 20";
    place.on_model(&format!("{command} --cost gpu,kernel --cuda-graph"))?;
    let results = place.json("results.json")?;
    let (costs, layers) = (&results["costs"]["run"], results["layers"].as_array().unwrap());
    ensure!(
        costs["gpu"].as_f64() > Some(0.0)
            && layers.iter().any(|layer| layer["nodes"][0].is_string()),
        "{results}"
    );
    ensure!(is_stand_in() || costs["kernel"].as_f64() > Some(0.0), "{results}");

    place.on_model(&format!("{command} --trace trace.json"))?;
    let (trace, groups) =
        (place.json("trace.json")?, ["Host", "TensorRT layers", "CUDA calls", "GPU 0"]);
    // The last two are CUPTI's.
    for group in &groups[..if is_stand_in() { 2 } else { 4 }] {
        let mut events = trace["traceEvents"].as_array().unwrap().iter();
        ensure!(events.any(|event| event["cat"] == *group), "the trace lacks {group}");
    }
    Ok(())
}

fn exec(place: &Workplace) -> Result<()> {
    place.on_model("build -o built")?;
    let printed = place.trtforge(
        "exec --loadEngine=built --duration=0 --warmUp=20 --iterations=3 --useCudaGraph --dumpLayerInfo \
         --exportTimes=times.json --exportProfile=profile.json --exportLayerInfo=layers.json",
    )?;
    ensure!(
        printed.contains("[I] Throughput: ") && printed.contains("[I] GPU Compute Time: min = "),
        "{printed}"
    );
    let (times, profile, layers) =
        (place.json("times.json")?, place.json("profile.json")?, place.json("layers.json")?);
    ensure!(
        times[2]["computeMs"].as_f64() > Some(0.0) && profile[1]["timeMs"].is_number(),
        "{times} {profile}"
    );
    ensure!(layers.get(0).unwrap_or(&layers)["Layers"][0].is_string(), "{layers}");
    Ok(())
}

//! Our engines beside those of NVIDIA's parser, built with the same options.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use trtforge::Segment;
use trtforge::profiler::Summary;

use super::{compiled, compiled_in_float16, engine, load, plan, runner};
use crate::builder;
use crate::case::Case;

const SLOWEST_RATIO: f64 = 1.03;
const WARM_UP: Duration = Duration::from_secs(2);
const ITERATIONS: usize = 500;

pub fn in_float32(name: &str, case: Case) -> Result<()> {
    is_no_slower_than_the_parser(name, &case, compiled(&case)?, "model.onnx")
}

/// The parser gets the file that ONNX Runtime's converter writes, with float32 inputs and outputs.
pub fn in_float16(name: &str, case: Case) -> Result<()> {
    let name = format!("{name} in float16");
    is_no_slower_than_the_parser(&name, &case, compiled_in_float16(&case)?, "model_fp16.onnx")
}

fn is_no_slower_than_the_parser(
    name: &str,
    case: &Case,
    compiled: Segment,
    file: &str,
) -> Result<()> {
    let (options, path) = (
        compiled.build_options(&Default::default()),
        case.model.files[0].path.with_file_name(file),
    );
    ensure!(path.exists(), "the parser needs {}", path.display());
    let engines = [
        engine(&compiled.network, options.clone())?,
        load(&plan(&builder()?.parse_with_nvidia(&path)?, options)?)?,
    ];
    let mut runners = [runner(&engines[0])?, runner(&engines[1])?];
    let largest =
        case.data_sets.iter().max_by_key(|data| data.inputs[0].len()).expect("a case has data");
    runners.iter_mut().try_for_each(|runner| runner.run(&largest.inputs).map(drop))?;

    // In alternation, so that both see the same clocks.
    let (start, mut samples) = (Instant::now(), [Vec::new(), Vec::new()]);
    while samples[1].len() < ITERATIONS {
        for (runner, samples) in runners.iter_mut().zip(&mut samples) {
            let call = Instant::now();
            runner.compute()?;
            samples.extend((start.elapsed() > WARM_UP).then(|| call.elapsed()));
        }
    }
    let [ours, theirs] =
        samples.map(|samples| Summary::of(&samples).expect("there are samples").median * 1e3);
    println!("{name}: ours {ours:.3} ms, the parser's {theirs:.3} ms, ratio {:.3}", ours / theirs);
    ensure!(ours <= theirs * SLOWEST_RATIO, "ours takes {:.3} times as long", ours / theirs);
    Ok(())
}

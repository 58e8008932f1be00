//! Timings in the lines that scripts read from trtexec.

use std::time::Duration;

use anyhow::Result;
use trtforge_profiler::quantile;

use crate::Inference;
use crate::cli::terminal::say;

/// Of the lines with averages, this many are printed from each end.
const AVERAGES_SHOWN: usize = 200;

/// With trtexec's prefix, since scripts count fields.
pub fn inform(line: impl std::fmt::Display) -> Result<()> {
    say(format_args!("[{}] [I] {line}", jiff::Zoned::now().strftime("%m/%d/%Y-%H:%M:%S")))
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

/// The steps on the GPU are all of a run only if the model is one engine.
pub fn latency(run: &Inference, is_one_engine: bool) -> Duration {
    if is_one_engine { run.upload + run.compute + run.download } else { run.wall }
}

pub fn summary(runs: &[Inference], percentiles: &[f64], is_one_engine: bool) -> [String; 9] {
    let total =
        |time: fn(&Inference) -> Duration| runs.iter().map(time).sum::<Duration>().as_secs_f64();
    let (wall, compute) = (total(|run| run.wall), total(|run| run.compute));
    let of = |time: &dyn Fn(&Inference) -> Duration| statistics(runs.iter().map(time), percentiles);
    [
        "=== Performance summary ===".into(),
        format!(
            "Throughput: {:.3} qps",
            runs.len() as f64 / if is_one_engine { compute } else { wall }
        ),
        format!("Latency: {}", of(&|run| latency(run, is_one_engine))),
        format!("Enqueue Time: {}", of(&|run| run.enqueue)),
        format!("H2D Latency: {}", of(&|run| run.upload)),
        format!("GPU Compute Time: {}", of(&|run| run.compute)),
        format!("D2H Latency: {}", of(&|run| run.download)),
        format!("Total Host Walltime: {wall:.5} s"),
        format!("Total GPU Compute Time: {compute:.5} s"),
    ]
}

/// One of the times themselves. Trtexec counts those above it in single precision, and rounds down.
fn by_rank(sorted: &[f64], percent: f64) -> f64 {
    let above = ((1.0 - percent as f32 / 100.0) * sorted.len() as f32) as usize;
    sorted[sorted.len().saturating_sub(above + 1)]
}

fn statistics(times: impl Iterator<Item = Duration>, percentiles: &[f64]) -> String {
    let mut sorted: Vec<f64> = times.map(milliseconds).collect();
    sorted.sort_by(f64::total_cmp);
    let (at, mean) =
        (|share| quantile(&sorted, share), sorted.iter().sum::<f64>() / sorted.len() as f64);
    let named = [("min", at(0.0)), ("max", at(1.0)), ("mean", mean), ("median", at(0.5))];
    let named = named.into_iter().map(|(name, time)| (name.to_owned(), time));
    let percentiles = percentiles
        .iter()
        .map(|&percent| (format!("percentile({percent}%)"), by_rank(&sorted, percent)));
    named
        .chain(percentiles)
        .map(|(name, time)| format!("{name} = {time:.5} ms"))
        .collect::<Vec<_>>()
        .join(", ")
}

/// A line for every `count` runs.
pub fn averages(runs: &[Inference], count: usize, is_one_engine: bool) -> Vec<String> {
    let line = |runs: &[Inference]| {
        let mean = |time: &dyn Fn(&Inference) -> Duration| {
            milliseconds(runs.iter().map(time).sum()) / count as f64
        };
        format!(
            "Average on {count} runs - GPU latency: {:.5} ms - Host latency: {:.5} ms (enqueue {:.5} ms)",
            mean(&|run| run.compute),
            mean(&|run| latency(run, is_one_engine)),
            mean(&|run| run.enqueue)
        )
    };
    let mut lines: Vec<_> = runs.chunks_exact(count).map(line).collect();
    if let omitted @ 1.. = lines.len().saturating_sub(2 * AVERAGES_SHOWN) {
        lines.splice(
            AVERAGES_SHOWN..AVERAGES_SHOWN + omitted,
            [format!("... Omitting {omitted} lines")],
        );
    }
    lines.splice(..0, ["=== Trace details ===".into(), format!("Trace averages of {count} runs:")]);
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lines_are_those_that_scripts_read() {
        let runs = [4, 1, 1]
            .map(|time| Inference { compute: Duration::from_millis(time), ..Inference::default() });
        let lines = summary(&runs, &[90.0], true);
        assert_eq!(lines[1], "Throughput: 500.000 qps");
        assert_eq!(
            lines[5],
            "GPU Compute Time: min = 1.00000 ms, max = 4.00000 ms, mean = 2.00000 ms, \
            median = 1.00000 ms, percentile(90%) = 4.00000 ms"
        );
        assert_eq!(
            averages(&runs.repeat(200), 1, true)[2 + AVERAGES_SHOWN],
            "... Omitting 200 lines"
        );
    }
}

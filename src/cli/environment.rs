//! What every command runs within: its logger, its trace, its costs and the files it must not replace.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use trtforge_logger::Logger;
use trtforge_profiler::cost::{Context, Costs, Request};
use trtforge_profiler::{Factories, Options, Run};
use trtforge_runtime::OutputFile;

use super::terminal::note;
use super::{logging, units};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Profiling")]
pub struct Args {
    /// Write a timeline that https://ui.perfetto.dev opens
    #[arg(long, global = true, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Measure each stage: wall, cpu, gpu (CUDA events), kernel (CUPTI) or a registered one
    #[arg(long = "cost", global = true, value_name = "NAME", value_delimiter = ',')]
    costs: Vec<String>,
    #[command(flatten)]
    pub logging: logging::Args,
}

pub struct Environment {
    #[cfg_attr(not(feature = "tensorrt"), expect(dead_code))]
    pub logger: Arc<dyn Logger>,
    trace: Option<(PathBuf, Run)>,
    costs: RefCell<Vec<String>>,
    stages: RefCell<BTreeMap<&'static str, Rc<Request>>>,
    sources: RefCell<Vec<PathBuf>>,
    outputs: RefCell<Vec<PathBuf>>,
}

impl Environment {
    pub fn start(mut args: Args) -> Result<Self> {
        let logger = args.logging.start()?;
        let known = Costs::global().names();
        if let Some(unknown) = args.costs.iter().find(|name| !known.contains(name)) {
            bail!(
                "there is no cost measurement `{unknown}`; the registered ones are {}",
                known.join(", ")
            );
        }
        args.costs.sort();
        args.costs.dedup();
        // It fails only if the program has registered it already.
        #[cfg(gpu)]
        let _ = Factories::global().register("tensorrt", trtforge_tensorrt::layer_profiler);
        let trace = args
            .trace
            .map(|path| Run::start(Factories::global(), &Options::default()).map(|run| (path, run)))
            .transpose()?;
        Ok(Self {
            logger,
            trace,
            costs: args.costs.into(),
            stages: RefCell::default(),
            sources: RefCell::default(),
            outputs: RefCell::default(),
        })
    }

    #[cfg(feature = "tensorrt")]
    pub fn is_tracing(&self) -> bool {
        self.trace.is_some()
    }

    /// The costs to measure if the user has named none.
    #[cfg(feature = "tensorrt")]
    pub fn default_costs(&self, names: &[&str]) {
        if self.costs.borrow().is_empty() {
            self.costs.replace(names.iter().map(|&name| name.into()).collect());
        }
    }

    /// Adds work on the CPU to a stage's costs.
    pub fn measure<T>(&self, stage: &'static str, work: impl FnOnce() -> T) -> T {
        self.measure_in(stage, &Context::default(), work)
    }

    pub fn measure_in<T>(
        &self,
        stage: &'static str,
        context: &Context,
        work: impl FnOnce() -> T,
    ) -> T {
        let request = self.stages.borrow_mut().entry(stage).or_default().clone();
        request.measure(Costs::global(), &self.costs.borrow(), context, work)
    }

    /// Takes the costs so far, in seconds by stage and name, and says why any name has none at all.
    pub fn take_costs(&self) -> BTreeMap<&'static str, BTreeMap<String, f64>> {
        let stages = self.stages.take();
        let mut problems: BTreeMap<String, String> =
            stages.values().flat_map(|request| request.problems()).collect();
        problems
            .retain(|name, _| !stages.values().any(|request| request.totals().contains_key(name)));
        problems.iter().for_each(|(name, problem)| {
            note(format_args!("note: the cost `{name}` was not measured: {problem}"))
        });
        let in_seconds = |request: &Request| {
            request.totals().into_iter().map(|(name, cost)| (name, cost.as_secs_f64())).collect()
        };
        stages
            .iter()
            .filter(|(_, request)| !request.totals().is_empty())
            .map(|(stage, request)| (*stage, in_seconds(request)))
            .collect()
    }

    /// Keeps later outputs from replacing these files.
    pub fn protect(&self, sources: impl IntoIterator<Item = PathBuf>) {
        self.sources.borrow_mut().extend(sources);
    }

    pub fn sources(&self) -> Vec<PathBuf> {
        self.sources.borrow().clone()
    }

    pub fn create_output(&self, path: &Path) -> Result<OutputFile> {
        let resolved = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        ensure!(
            !self.outputs.borrow().contains(&resolved),
            "two options name the same file, {}",
            path.display()
        );
        self.outputs.borrow_mut().push(resolved);
        Ok(OutputFile::create(path, &self.sources.borrow())?)
    }

    /// Prints the costs that no command has taken, and writes the trace.
    pub fn finish(mut self) -> Result<()> {
        for (stage, costs) in self.take_costs() {
            note(format_args!("cost of {stage}: {}", costs_text(&costs)));
        }
        let Some((path, run)) = self.trace.take() else { return Ok(()) };
        let report = run.finish();
        let mut timeline = report.timeline;
        timeline.notes.extend(
            report
                .declined
                .iter()
                .map(|(name, reason)| format!("the profiler `{name}` declined: {reason}")),
        );
        timeline.notes.extend(
            report
                .failures
                .iter()
                .map(|(name, error)| format!("the profiler `{name}` gave nothing: {error}")),
        );
        timeline.notes.iter().for_each(|text| note(format_args!("note: {text}")));
        Ok(self.create_output(&path)?.finish(timeline.to_trace().to_string().as_bytes())?)
    }
}

pub fn costs_text(costs: &BTreeMap<String, f64>) -> String {
    costs
        .iter()
        .map(|(name, cost)| format!("{name} {}", units::seconds(*cost)))
        .collect::<Vec<_>>()
        .join(", ")
}

//! What every command runs within: its observer, its trace, and the files that it reads and writes.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use trtforge_formats::tensor_files;
use trtforge_profiler::cost::Costs;

use super::console::Console;
use super::logging;
use super::terminal::{self, note};
use crate::{Compiler, Device, FileClaims, Opened, Settings, StageCosts, Trace};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Profiling")]
pub struct Args {
    /// Write a timeline that https://ui.perfetto.dev opens
    #[arg(long, global = true, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Measure each stage: wall, cpu, gpu (CUDA events), kernel (CUPTI) or a registered one
    #[arg(long = "cost", global = true, value_name = "NAME", value_delimiter = ',')]
    pub costs: Vec<String>,
    #[command(flatten)]
    pub logging: logging::Args,
}

pub struct Environment {
    pub console: Arc<Console>,
    trace: Option<(PathBuf, Trace)>,
    claims: RefCell<FileClaims>,
    clearance: Cell<Clearance>,
}

/// Whether the trace may be written after an error.
#[derive(Clone, Copy, PartialEq)]
enum Clearance {
    /// The model's files are not known yet, so the trace replaces no file.
    Pending,
    Granted,
    /// Some output would replace an input or another output.
    Denied,
}

impl Environment {
    pub fn start(args: Args) -> Result<Self> {
        let logger = args.logging.start()?;
        let known = Costs::global().names();
        if let Some(unknown) = args.costs.iter().find(|name| !known.contains(name)) {
            bail!(
                "there is no cost measurement `{unknown}`; the registered ones are {}",
                known.join(", ")
            );
        }
        let console = Console {
            logger,
            costs: (!args.costs.is_empty()).then(|| StageCosts::new(args.costs)),
            bars: Default::default(),
            interrupt: super::interrupt::Interrupt::listen()?,
            has_printed_costs: false.into(),
            write_error: None.into(),
        };
        Ok(Self {
            console: Arc::new(console),
            trace: args.trace.map(|path| Trace::start().map(|trace| (path, trace))).transpose()?,
            claims: RefCell::default(),
            clearance: Cell::new(Clearance::Pending),
        })
    }

    pub fn is_tracing(&self) -> bool {
        self.trace.is_some()
    }

    pub fn compiler(&self, mut settings: Settings) -> Compiler {
        settings.builder.keep_node_names |= self.is_tracing();
        Compiler::new(settings).observer(self.console.clone())
    }

    /// A compiler for a command that builds. It converts for the installed TensorRT at once, and leaves a
    /// missing one for the build to report.
    pub fn compiler_for_engines(&self, mut settings: Settings) -> Compiler {
        settings.target.release = crate::build::installed_release().unwrap_or_default();
        self.compiler(settings)
    }

    pub fn compiler_for(&self, device: Device, settings: Settings) -> Compiler {
        if device == Device::Cpu {
            self.compiler(settings)
        } else {
            self.compiler_for_engines(settings)
        }
    }

    fn claim(&self, claim: impl FnOnce(&mut FileClaims) -> crate::Result<()>) -> crate::Result<()> {
        claim(&mut self.claims.borrow_mut()).inspect_err(|_| self.clearance.set(Clearance::Denied))
    }

    /// For a file, or for every tensor file in a folder.
    pub fn will_read(
        &self,
        places: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> crate::Result<()> {
        self.claim(|claims| {
            claims.read(places.into_iter().flat_map(|place| tensor_files(place.as_ref())))
        })
    }

    pub fn will_write(
        &self,
        files: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> crate::Result<()> {
        files.into_iter().try_for_each(|file| {
            terminal::give_way_to(file.as_ref());
            self.claim(|claims| claims.write(file.as_ref()))
        })
    }

    pub fn will_write_into(&self, folder: &Path) -> crate::Result<()> {
        self.claim(|claims| claims.write_into(folder))
    }

    /// For a folder that takes no other output. `check` may refuse it first.
    pub fn will_fill(
        &self,
        folder: &Path,
        check: fn(&Path) -> crate::Result<()>,
    ) -> crate::Result<()> {
        self.claim(|claims| check(folder).and_then(|()| claims.fill(folder)))
    }

    /// Checks the trace's path, after those of the command's other files.
    pub fn check_trace(&self) -> crate::Result<()> {
        self.will_write(self.trace.iter().map(|(path, _)| path))?;
        self.clearance.set(Clearance::Granted);
        Ok(())
    }

    /// Reads the model or the artifact, once the command has named its other files.
    pub fn open(&self, compiler: &Compiler, path: &Path) -> crate::Result<Opened> {
        let samples = compiler.sample_files().into_iter();
        self.claim(|claims| claims.read(samples.chain([path.to_owned()])))?;
        let opened = compiler.open(path)?;
        self.claim(|claims| claims.read(opened.files().iter().map(|file| &file.path)))?;
        let others = match &opened {
            Opened::Model(model) => crate::tokenizer::TextFiles::paths_beside(model),
            Opened::Artifact(artifact) => artifact
                .compiled()?
                .iter()
                .flat_map(|origin| &origin.model().files)
                .map(|file| file.path.clone())
                .collect(),
        };
        self.claim(|claims| claims.read(others))?;
        self.check_trace().map(|()| opened)
    }

    /// Prints the costs, and writes the trace.
    pub fn finish(mut self) -> Result<()> {
        self.console.finish()?;
        let Some((path, trace)) = self.trace.take() else { return Ok(()) };
        if self.clearance.get() == Clearance::Denied
            || (self.clearance.get() == Clearance::Pending && path.is_file())
        {
            return Ok(());
        }
        trace.finish(&path)?.iter().for_each(|text| note(format_args!("note: {text}")));
        Ok(())
    }
}

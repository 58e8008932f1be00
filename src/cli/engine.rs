//! From a model file to an engine's plan, with the time that each half takes.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use trtforge_logger::Logger;
use trtforge_tensorrt::{BuildOptions, Session, Version};

use super::model::{self, Precision};
use super::progress::Bars;
use crate::{Compiled, Model, Unbounded};

pub struct Times {
    /// From opening the model until TensorRT holds every layer.
    pub convert: Duration,
    pub build: Duration,
}

/// A converted model that TensorRT has not seen yet.
pub struct Job {
    pub model: Model,
    pub compiled: Compiled,
    session: Session,
    options: BuildOptions,
    converting: Duration,
}

impl Job {
    /// The model's faults are reported before TensorRT's absence, since they need no library.
    pub fn start(
        args: &model::Args,
        logger: Arc<dyn Logger>,
        unbounded: Unbounded,
    ) -> Result<Self> {
        let start = Instant::now();
        let model = args.read()?;
        let compiled = args.compile(&model, unbounded)?;
        let converting = start.elapsed();
        let options = BuildOptions {
            tf32: args.precision == Precision::Tf32,
            ..crate::build_options(&compiled)
        };
        Ok(Self { session: Session::new(logger)?, model, compiled, options, converting })
    }

    pub fn version(&self) -> Version {
        self.session.version()
    }

    pub fn build(self, plan: &mut (dyn Write + Send)) -> Result<Times> {
        let start = Instant::now();
        let definition = self.session.define(&self.compiled.network)?;
        let convert = self.converting + start.elapsed();
        let start = Instant::now();
        definition.build(&self.options, &Bars::until_interrupted()?, plan)?;
        Ok(Times { convert, build: start.elapsed() })
    }
}

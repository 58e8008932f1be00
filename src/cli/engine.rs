//! From a model file to an engine's plan, with the time that each half takes.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use trtforge_tensorrt::{BuildOptions, Session, Target, Version};

use super::Environment;
use super::model::{self, Precision};
use super::progress::Bars;
use crate::{Compiled, Unbounded};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The engine is for any machine.
    Shipping,
    /// It is for this machine's GPU, and may be profiled there.
    Running,
}

pub struct Times {
    /// Reading and converting the model, and handing every layer to TensorRT.
    pub convert: Duration,
    pub build: Duration,
}

/// A converted model that TensorRT has not seen yet.
pub struct Job<'e> {
    pub compiled: Compiled,
    environment: &'e Environment,
    session: Session,
    options: BuildOptions,
    converting: Duration,
}

impl<'e> Job<'e> {
    /// The model's faults are reported before TensorRT's absence, since they need no library.
    pub fn start(
        args: &model::Args,
        purpose: Purpose,
        environment: &'e Environment,
    ) -> Result<Self> {
        let start = Instant::now();
        let compiled = args.compile(&args.read(environment)?, Unbounded::Refuse, environment)?;
        let converting = start.elapsed();
        Ok(Self { converting, ..Self::of(compiled, args, purpose, environment)? })
    }

    pub fn of(
        compiled: Compiled,
        args: &model::Args,
        purpose: Purpose,
        environment: &'e Environment,
    ) -> Result<Self> {
        ensure!(
            args.targets.len() == 1 || !args.targets.contains(&None),
            "the target `default` cannot be combined with others"
        );
        let is_local = purpose == Purpose::Running;
        let options = BuildOptions {
            tf32: args.precision == Precision::Tf32,
            targets: if is_local && args.targets.is_empty() {
                vec![Target::Current]
            } else {
                args.targets.iter().flatten().copied().collect()
            },
            detailed: is_local || environment.is_tracing(),
            ..crate::build_options(&compiled)
        };
        Ok(Self {
            session: Session::new(environment.logger.clone())?,
            environment,
            compiled,
            options,
            converting: Duration::ZERO,
        })
    }

    pub fn version(&self) -> Version {
        self.session.version()
    }

    pub fn build(self, plan: &mut (dyn Write + Send)) -> Result<(Compiled, Times)> {
        let start = Instant::now();
        let definition =
            self.environment.measure("convert", || self.session.define(&self.compiled.network))?;
        let convert = self.converting + start.elapsed();
        let (bars, start) = (Bars::until_interrupted()?, Instant::now());
        self.environment.measure("build", || definition.build(&self.options, &bars, plan))?;
        let times = Times { convert, build: start.elapsed() };
        drop(definition);
        Ok((self.compiled, times))
    }
}

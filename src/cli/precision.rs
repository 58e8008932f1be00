//! The options for the engine's arithmetic, and calibration.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use trtforge_fallback::{Executor, Plan, standing_for};
use trtforge_graph::{Node, Selector};
use trtforge_layers::TensorId;
use trtforge_precision::{Policy, Reason, Report, largest_finite};
use trtforge_runtime::read_inputs;

use super::{model, split};
use crate::{Compiled, DType, Model, Tensor, Unbounded};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Precision {
    /// The model's own types, with full float32 products
    #[default]
    Fp32,
    /// The same, but the GPU may round the operands of float32 products to 10 bits
    Tf32,
    /// Float16, except where that could overflow, underflow or lose integers
    Fp16,
    /// The same in bfloat16
    Bf16,
}

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Args {
    /// The arithmetic that the engine may use
    #[arg(
        long = "precision",
        value_name = "PRECISION",
        value_enum,
        default_value = "fp32",
        help_heading = "Precision"
    )]
    pub level: Precision,
    /// Let what stays small on these inputs into 16 bits too: a folder as for `run`, or a folder of those
    #[arg(long, value_name = "DIR", help_heading = "Precision")]
    calibrate: Option<PathBuf>,
    /// Keep this node in float32; repeat for each
    #[arg(long, value_name = "NAME", help_heading = "Precision")]
    fp32_node: Vec<String>,
    /// Keep these operators, or families of them, in float32
    #[arg(long, value_name = "OPERATOR|FAMILY", value_delimiter = ',', help_heading = "Precision")]
    fp32_op: Vec<String>,
    /// Give the engine's float32 inputs and outputs the 16-bit type too
    #[arg(long, conflicts_with = "fallback", help_heading = "Precision")]
    pub half_io: bool,
    /// Allows TF32 at any level, as trtexec does.
    #[cfg(feature = "tensorrt")]
    #[arg(skip)]
    pub adds_tf32: bool,
}

/// What `--precision` did to a model.
#[derive(Default)]
pub struct Narrowed {
    pub report: Report,
    /// The FLOPs of matmuls, convolutions and attention that are in 16 bits, and all of them.
    pub product_flops: [u64; 2],
}

impl Narrowed {
    pub fn of<'c>(policy: &Policy, parts: impl IntoIterator<Item = &'c mut Compiled>) -> Self {
        let mut narrowed = Self::default();
        for part in parts {
            narrowed.report.merge(policy.apply(&mut part.network));
            for (total, flops) in narrowed.product_flops.iter_mut().zip(part.product_flops()) {
                *total = total.saturating_add(flops);
            }
        }
        narrowed
    }

    /// The share of the work that is in 16 bits, and what was assumed for it.
    pub fn summary(&self) -> Vec<String> {
        let [half, all] = self.product_flops.map(u128::from);
        let share = (half * 100).checked_div(all).map(|percent| {
            let may_gain = percent < 90 && self.report.float32.contains_key(&Reason::OutOfRange);
            let hint = if may_gain { " With --calibrate, more may be." } else { "" };
            format!("{percent}% of the FLOPs of matmuls and convolutions are in 16 bits.{hint}")
        });
        let assumptions = self.report.assumptions().into_iter();
        let assumptions =
            assumptions.map(|(text, names)| format!("Assumed: {text}: {}", split::some_of(&names)));
        share.into_iter().chain(assumptions).collect()
    }
}

impl Args {
    pub fn half_type(&self) -> Option<DType> {
        match self.level {
            Precision::Fp16 => Some(DType::Float16),
            Precision::Bf16 => Some(DType::BFloat16),
            Precision::Fp32 | Precision::Tf32 => None,
        }
    }

    /// As words of a command, for a model that has only some of the nodes.
    pub fn as_options(&self, has_node: &dyn Fn(&str) -> bool) -> Vec<String> {
        let level = self.level.to_possible_value().filter(|_| self.level != Precision::Fp32);
        let level = level.iter().map(|own| ["--precision", own.get_name()]);
        let nodes =
            self.fp32_node.iter().filter(|name| has_node(name)).map(|name| ["--fp32-node", name]);
        let kinds = self.fp32_op.iter().map(|kind| ["--fp32-op", kind]);
        level
            .chain(nodes)
            .chain(kinds)
            .flatten()
            .chain(self.half_io.then_some("--half-io"))
            .map(String::from)
            .collect()
    }

    pub fn policy(&self, model: &Model, args: &model::Args) -> Result<Option<Policy>> {
        let Some(dtype) = self.half_type() else {
            let is_plain = self.calibrate.is_none()
                && self.fp32_node.is_empty()
                && self.fp32_op.is_empty()
                && !self.half_io;
            ensure!(
                is_plain,
                "--calibrate, --fp32-node, --fp32-op and --half-io need --precision fp16 or bf16"
            );
            return Ok(None);
        };
        let mut policy = Policy {
            pinned: self.pinned(model)?,
            narrows_ports: self.half_io,
            model_inputs: Some(
                model.names(&model.graph.inputs).into_iter().map(String::from).collect(),
            ),
            ..Policy::new(dtype)
        };
        if let Some(folder) = &self.calibrate {
            for sample in
                samples(folder).with_context(|| format!("cannot read {}", folder.display()))?
            {
                calibrate(
                    model,
                    &read_inputs(&sample, &model.names(&model.graph.inputs))?,
                    args,
                    &mut policy,
                )?;
            }
        }
        Ok(Some(policy))
    }

    fn pinned(&self, model: &Model) -> Result<HashSet<String>> {
        // Registering them declares the families.
        crate::converters()?;
        let selector = Selector {
            names: self.fp32_node.iter().cloned().collect(),
            kinds: self.fp32_op.clone(),
        };
        selector.check(&model.graph, "keep in float32").map_err(anyhow::Error::msg)?;
        // Splitting a model renames the nodes that share a name.
        let mut renamed = model.clone();
        renamed.make_names_unique();
        let nodes = model.graph.nodes.iter().chain(&renamed.graph.nodes);
        let pinned = nodes.flat_map(Node::with_inner_nodes).filter(|node| selector.matches(node));
        Ok(pinned.flat_map(Node::with_inner_nodes).map(|node| node.name.clone()).collect())
    }
}

fn samples(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut folders =
        folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    folders.retain(|path| path.is_dir());
    Ok(if folders.is_empty() { vec![folder.to_owned()] } else { folders })
}

/// Runs the model in float32, and notes the largest value of each input and node.
fn calibrate(
    model: &Model,
    inputs: &[Tensor],
    args: &model::Args,
    policy: &mut Policy,
) -> Result<()> {
    let profile = args.profile(model, Unbounded::From(inputs))?;
    let (outer, segments): (_, Vec<Compiled>) = if args.fallback {
        let plan = Plan::new(model, profile, &args.request(model)?)?;
        (plan.outer, plan.segments.into_iter().map(|segment| segment.compiled).collect())
    } else {
        let compiled = crate::compile(model, profile, args.options(), crate::converters()?)?;
        (standing_for(&compiled), vec![compiled])
    };
    let observed = |number: usize, inputs: &[Tensor]| -> Result<_> {
        let (compiled, network) = (&segments[number], &segments[number].network);
        let mut largest = vec![0f32; network.tensors.len()];
        let mut is_computed = vec![false; largest.len()];
        let outputs = trtforge_eval::run_observed(
            network,
            &compiled.engine_inputs(inputs)?,
            &mut |id, tensor| {
                largest[id.index()] = largest[id.index()].max(largest_finite(tensor));
                is_computed[id.index()] = true;
            },
        )?;
        let mut ports = network.inputs.iter().chain(&network.outputs);
        ensure!(
            !policy.narrows_ports
                || ports.all(|port| largest[port.tensor.index()] <= policy.largest()),
            "a calibrated input or output is too large for --half-io"
        );
        let note = |sizes: &mut HashMap<String, f32>, name: &str, id: TensorId| {
            let size = sizes.entry(name.into()).or_default();
            *size = size.max(largest[id.index()]);
        };
        network
            .inputs
            .iter()
            .for_each(|port| note(&mut policy.samples.inputs, &port.name, port.tensor));
        // Constants are judged by themselves, and a branch that is not taken shows nothing.
        for layer in network.layers.iter().filter(|layer| !layer.inputs.is_empty()) {
            let computed = layer.outputs.iter().filter(|id| is_computed[id.index()]);
            computed.for_each(|&id| note(&mut policy.samples.nodes, &layer.source, id));
        }
        Ok(compiled.model_outputs(&outputs))
    };
    Executor::new(&outer).run(inputs, observed).map(drop)
}

//! The options that every command with a model shares.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use trtforge_fallback::Request;
use trtforge_graph::{DeclaredDim, Node, Selector};
use trtforge_precision::Policy;
use trtforge_runtime::override_defaults;

use super::Environment;
use super::precision::{self, Narrowed};
use super::terminal::note;
use crate::{Compiled, Model, Options, Profile, Selection, Unbounded};

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Args {
    /// An ONNX file, a frozen TensorFlow graph or a SavedModel's folder. On a GPU, `run` and
    /// `bench` also take an engine or a model with engines
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    #[command(flatten)]
    pub shapes: super::shapes::Args,
    #[command(flatten)]
    pub precision: precision::Args,
    /// Made when the model is first read, since calibrating is slow.
    #[arg(skip)]
    policy: OnceCell<Option<Policy>>,
    #[arg(skip)]
    has_narrowed: OnceCell<()>,
    #[command(flatten)]
    pub cache: super::cache::Args,
    /// Compute float64 tensors in float32, since TensorRT has no float64
    #[arg(long)]
    narrow_float64: bool,
    /// The SavedModel's signature [default: serving_default, or the only one]
    #[arg(long, value_name = "NAME", help_heading = "TensorFlow")]
    signature: Option<String>,
    /// The tags of the SavedModel's graph [default: serve, or those of the only one]
    #[arg(long, value_name = "TAG", value_delimiter = ',', help_heading = "TensorFlow")]
    tags: Vec<String>,
    /// Make this tensor of a frozen graph an input; repeat for each [default: its placeholders]
    #[arg(long, value_name = "NODE[:N]", help_heading = "TensorFlow")]
    input_node: Vec<String>,
    /// Make this tensor of a frozen graph an output; repeat for each [default: its final nodes]
    #[arg(long, value_name = "NODE[:N]", help_heading = "TensorFlow")]
    output_node: Vec<String>,
    /// Run the nodes that do not convert on ONNX Runtime
    #[arg(long, help_heading = "Fallback")]
    pub fallback: bool,
    /// Keep this node out of TensorRT; repeat for each
    #[arg(long, value_name = "NAME", requires = "fallback", help_heading = "Fallback")]
    keep_out_node: Vec<String>,
    /// Keep these operators, or families of them, out of TensorRT
    #[arg(
        long,
        value_name = "OPERATOR|FAMILY",
        value_delimiter = ',',
        requires = "fallback",
        help_heading = "Fallback"
    )]
    keep_out_op: Vec<String>,
    /// Keep smaller segments out of TensorRT [default: judge each segment by its cost]
    #[arg(long, value_name = "NODES", requires = "fallback", help_heading = "Fallback")]
    min_segment_size: Option<usize>,
    #[cfg(feature = "tensorrt")]
    #[command(flatten)]
    pub builder: super::builder::Args,
}

impl Args {
    /// With every option at its default.
    #[cfg(feature = "tensorrt")]
    pub fn of(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn read(&self, environment: &Environment) -> Result<Model> {
        self.read_for(None, environment)
    }

    /// An input with a default is a constant, unless a shape option or `inputs` has it.
    pub fn read_for(&self, inputs: Option<&Path>, environment: &Environment) -> Result<Model> {
        environment.protect([self.path.clone()]);
        let selection = Selection {
            signature: self.signature.clone(),
            tags: self.tags.clone(),
            inputs: self.input_node.clone(),
            outputs: self.output_node.clone(),
        };
        let mut model =
            environment.measure("convert", || crate::read_model_part(&self.path, &selection))?;
        environment.protect(model.files.clone());
        for options in self.shapes.options()? {
            let names = options
                .shapes
                .iter()
                .map(|own| &own.name)
                .chain(options.values.iter().map(|own| &own.name));
            model.override_defaults(|name| names.clone().any(|own| own == name));
        }
        inputs.map(|place| override_defaults(&mut model, place)).transpose()?;
        if self.policy.get().is_none() {
            let policy = self.precision.policy(&model, self)?;
            self.policy.get_or_init(|| policy);
        }
        Ok(model)
    }

    /// Applies `--precision` to the parts of the model that was read.
    pub fn narrow<'c>(&self, parts: impl IntoIterator<Item = &'c mut Compiled>) -> Narrowed {
        let _span = tracing::debug_span!("choose precisions").entered();
        let policy = self.policy.get().and_then(Option::as_ref);
        policy.map(|policy| Narrowed::of(policy, parts)).unwrap_or_default()
    }

    /// [`Args::narrow`], which says what it assumed the first time that the model is converted.
    pub fn narrow_aloud<'c>(&self, parts: impl IntoIterator<Item = &'c mut Compiled>) {
        let narrowed = self.narrow(parts);
        self.has_narrowed.get_or_init(|| narrowed.summary().iter().for_each(note));
    }

    /// Whether a `--dim` is for the inputs. With `--fallback`, it may bound a length inside the model.
    fn is_for_inputs(&self, model: &Model, name: &str) -> bool {
        let shapes =
            model.graph.inputs.iter().filter_map(|&id| model[id].declared.as_ref()?.shape.as_ref());
        !self.fallback
            || shapes.flatten().any(|dim| matches!(dim, DeclaredDim::Named(own) if own == name))
    }

    pub fn profile(&self, model: &Model, unbounded: Unbounded) -> Result<Profile> {
        let mut options = self.shapes.options()?;
        ensure!(
            options.len() == 1 || !self.fallback,
            "--fallback takes one optimization profile, as ONNX Runtime uses no more"
        );
        options
            .iter_mut()
            .for_each(|own| own.dims.retain(|dim| self.is_for_inputs(model, &dim.name)));
        Ok(Profile::resolve_several(model, &options, unbounded)?)
    }

    /// The options, other than shapes, that convert a part of the model as the whole is converted.
    pub fn conversion_options(&self, part: &Model) -> Vec<String> {
        let nodes = || part.graph.nodes.iter().flat_map(Node::with_inner_nodes);
        let has_node = |name: &str| nodes().any(|node| node.name == name);
        let mut words = self.precision.as_options(&has_node);
        let mut add = |option: &str, value: Option<&str>| {
            words.extend([option].into_iter().chain(value).map(String::from))
        };
        for (flag, is_set) in
            [("--narrow-float64", self.narrow_float64), ("--fallback", self.fallback)]
        {
            is_set.then(|| add(flag, None));
        }
        self.keep_out_node
            .iter()
            .filter(|name| has_node(name))
            .for_each(|name| add("--keep-out-node", Some(name)));
        self.keep_out_op.iter().for_each(|kind| add("--keep-out-op", Some(kind)));
        self.min_segment_size.inspect(|size| add("--min-segment-size", Some(&size.to_string())));
        words
    }

    pub fn options(&self) -> Options {
        Options { narrow_float64: self.narrow_float64 }
    }

    pub fn compile(
        &self,
        model: &Model,
        profile: Profile,
        environment: &Environment,
    ) -> Result<Compiled> {
        let converters = crate::converters()?;
        environment.measure("convert", || {
            let mut compiled = crate::compile(model, profile, self.options(), converters)?;
            self.narrow_aloud([&mut compiled]);
            Ok(compiled)
        })
    }

    pub fn request(&self, model: &Model) -> Result<Request<'static>> {
        let mut lengths = self.shapes.options()?.swap_remove(0).dims;
        lengths.retain(|dim| !self.is_for_inputs(model, &dim.name));
        Ok(Request {
            options: self.options(),
            keep_out: Selector {
                names: self.keep_out_node.iter().cloned().collect(),
                kinds: self.keep_out_op.clone(),
            },
            lengths,
            min_segment_size: self.min_segment_size,
            ..Request::new(crate::converters()?)
        })
    }
}

//! Converts a model for an ONNX parser, and saves it with what it was exported for.

use std::path::Path;

use serde_json::json;
use trtforge_export::{Limits, Outer, Part, assemble};
use trtforge_formats::check_unchanged;
use trtforge_formats::onnx::{LARGEST_FILE, export};
use trtforge_graph::{Model, OpKind};
use trtforge_layers::{ParserVersion, Release};
use trtforge_tensor::Bounds;

use crate::artifact::stored::name_for;
use crate::partition::SEGMENT_OPERATOR;
use crate::reports::ExportReport;
use crate::shapes::Unbounded;
use crate::{
    Compiled, Compiler, Dimension, Error, Input, OutputFile, Profile, Range, Result, Segment,
};

/// The metadata that says what a file was exported for. Users keep these files, so a change to its
/// meaning needs a new number.
const METADATA_KEY: &str = "trtforge.export";
const FORMAT: u32 = 1;

/// A converted model in ONNX's operators.
pub struct Exported {
    compiled: Compiled,
    model: Model,
    report: ExportReport,
}

fn part<'n>((segment, network): (&Segment, &'n trtforge_layers::Network)) -> Part<'n> {
    let limits = |input: &Input| {
        let dim = |(axis, dim): (usize, &Dimension)| {
            let Range { min, max, .. } = dim.range;
            let bounds = (min > 0 || dim.is_limited()).then(|| Bounds::new(min as i64, max as i64));
            (dim.name.clone().unwrap_or(format!("{}_{axis}", input.name)), bounds)
        };
        let values = input.values.iter().map(|range| Bounds::new(range.min, range.max));
        Limits { dims: input.dims.iter().enumerate().map(dim).collect(), values: values.collect() }
    };
    Part { network, inputs: segment.profiles.span.inputs.iter().map(limits).collect() }
}

impl Dimension {
    /// False for a dimension that was given no range.
    pub fn is_limited(&self) -> bool {
        (self.range.max as i64) < Bounds::LENGTH.max
    }
}

impl Compiler {
    /// Converts a model for the ONNX parser of this TensorRT and later ones. That needs no library.
    /// A dimension with no range may have any size.
    pub fn export(&self, model: &Model, parser: ParserVersion) -> Result<Exported> {
        self.settings.refuse_state("an ONNX file")?;
        let compiler =
            self.with_settings(|settings| settings.target.release = Release::Parser(parser));
        let compiled = compiler.compile_with(model, Unbounded::AllowFrom(0))?;
        compiled.export(parser)
    }
}

impl Compiled {
    /// The model must have been converted for this parser.
    #[doc(hidden)]
    pub fn export(self, parser: ParserVersion) -> Result<Exported> {
        let _span = tracing::debug_span!("export").entered();
        self.compiler.settings.refuse_state("an ONNX file")?;
        if self.segments().is_empty() {
            return Err(Error::NoEngine(self.partition().unwrap_or_default().into()));
        }
        let with_sums = |segment: &Segment| self.compiler.settings.with_sums(&segment.network);
        let networks: Vec<_> = self.segments().iter().map(with_sums).collect();
        let outer = Outer {
            model: &self.partition.outer,
            placeholder: OpKind::named(SEGMENT_OPERATOR),
            parts: self.segments().iter().zip(&networks).map(part).collect(),
            is_whole: self.partition.is_whole,
            has_own_nodes: self.partition.has_nodes_outside(),
        };
        let mut model = assemble(&outer, &self.model, parser).map_err(Error::Export)?;
        model.header.metadata.insert(METADATA_KEY.into(), self.export_metadata(parser).to_string());
        let report = ExportReport {
            nodes: model.graph.node_count(),
            opset: model.header.opsets[""],
            retyped: self.retyped_ports(),
            partition: self.partition(),
            precision: self.precision().clone(),
            ..ExportReport::default()
        };
        Ok(Exported { compiled: self, model, report })
    }

    fn export_metadata(&self, parser: ParserVersion) -> serde_json::Value {
        let settings = &self.compiler.settings;
        let input = |input: &Input| {
            let dims = input.dims.iter().map(|dim| dim.is_limited().then_some(dim.range));
            json!({ "name": input.name, "dims": dims.collect::<Vec<_>>(), "values": input.values })
        };
        let profile = |profile: &Profile| profile.inputs.iter().map(input).collect::<Vec<_>>();
        json!({
            "format": FORMAT,
            "tensorrt": parser,
            "precision": settings.precision,
            "profiles": self.profiles.each().iter().map(profile).collect::<Vec<_>>(),
            "inner_dims": settings.inner_dims(&self.model),
            "assumptions": self.precision().assumptions,
        })
    }
}

impl Exported {
    /// The networks that were written, their ranges and their precision.
    pub fn compiled(&self) -> &Compiled {
        &self.compiled
    }

    /// The model that [`Exported::save`] writes.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Writes a file that appears whole or not at all, and never over a sample or one of the model's. Weights
    /// beyond 2 GB go into one file beside it.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<ExportReport> {
        self.save_within(path.as_ref(), LARGEST_FILE)
    }

    #[doc(hidden)]
    pub fn save_within(&self, path: &Path, largest_file: usize) -> Result<ExportReport> {
        let sources = &self.compiled.model.files;
        self.compiled.compiler.claims(&self.compiled.model).write(path)?;
        let (mut output, mut file) =
            (OutputFile::create(path)?, export(&self.model).map_err(Error::Export)?);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let beside = (file.size() > largest_file)
            .then(|| file.move_weights_out(|parts| name_for(&name, parts, "data")));
        if file.size() > largest_file {
            return Err(Error::Export(
                "even without the main graph's weights, the model exceeds the size of an ONNX file"
                    .into(),
            ));
        }
        let (bytes, files_beside) = (file.bytes(), output.write_beside(beside)?);
        let written = output.append(&bytes);
        check_unchanged(sources)?;
        written.and_then(|()| output.commit())?;
        Ok(ExportReport { bytes: bytes.len() as u64, files_beside, ..self.report.clone() })
    }
}

//! The dry run: the real converters, and no TensorRT.

use serde::Serialize;
use trtforge_graph::Model;

use super::compiled::Conversion;
use super::{Compiled, Compiler};
use crate::reports::{NetworkReport, PartitionReport, PrecisionReport};
use crate::shapes::Unbounded;
use crate::{Error, Refused, Result, Segment, Stage};

/// What a dry run found.
#[derive(Clone, Default, Serialize)]
pub struct CheckReport {
    /// Whether the whole model becomes one engine.
    pub converts: bool,
    /// The number of nodes, those of subgraphs included.
    pub nodes: usize,
    /// What does not convert.
    #[serde(flatten)]
    pub refused: Refused,
    /// The one engine's network, if the model converts.
    #[serde(flatten)]
    pub network: Option<NetworkReport>,
    /// What is in 16 bits.
    #[serde(flatten)]
    pub precision: PrecisionReport,
    /// What fallback would make of the model.
    #[serde(rename = "split", skip_serializing_if = "Option::is_none")]
    pub partition: Option<PartitionReport>,
    /// The nodes that ONNX Runtime cannot run either. With any, there is no partition.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stranded: Option<Refused>,
    #[serde(skip)]
    compiled: Option<Compiled>,
}

impl CheckReport {
    /// The networks that TensorRT would get.
    pub fn segments(&self) -> &[Segment] {
        self.compiled.as_ref().map_or(&[], Compiled::segments)
    }
}

impl Compiler {
    /// Converts a model, and reports what would run where. A dimension with no range may have any
    /// positive size. A refusal is a finding, not an error.
    pub fn check(&self, model: &Model) -> Result<CheckReport> {
        let model = &self.prepare(model)?;
        let profiles = self.profiles(model, Unbounded::AllowFrom(1))?;
        let conversion = Conversion::first(self, model);
        let fallback = self.settings.fallback.clone().unwrap_or_default();
        let mut report = CheckReport { nodes: model.graph.node_count(), ..CheckReport::default() };

        // With nodes kept out, the model as a whole is converted only to learn what is refused.
        let whole = match fallback.keep_out.is_empty() {
            true => conversion.compile(profiles.clone(), None).map(Some),
            false => self
                .observer
                .measure(Stage::Convert, || conversion.recognise(&profiles, None))
                .map(|_| None),
        };
        let whole = match whole {
            Err(Error::Refused(refused)) if self.settings.has_state() => {
                return Ok(CheckReport { refused, ..report });
            }
            Err(Error::Refused(refused)) => {
                report.refused = refused;
                None
            }
            other => other?,
        };
        let compiled = match whole {
            Some(whole) => whole,
            None => match conversion.compile(profiles, Some(&fallback)) {
                Err(Error::Stranded(stranded)) => {
                    return Ok(CheckReport { stranded: Some(stranded), ..report });
                }
                split => split?,
            },
        };
        report.partition = PartitionReport::new(&compiled.partition);
        let Refused { nodes, ports, .. } = &report.refused;
        report.converts =
            nodes.is_empty() && ports.is_empty() && !compiled.partition.has_nodes_outside();
        report.network =
            compiled.segments().first().filter(|_| report.converts).map(NetworkReport::new);
        report.precision = compiled.precision().clone();
        Ok(CheckReport { compiled: Some(compiled), ..report })
    }

    /// [`Compiler::check`], with [`CheckReport::partition`] even for a model that is one engine.
    pub fn check_each_node(&self, model: &Model) -> Result<CheckReport> {
        Self { lists_nodes: true, ..self.clone() }.check(model)
    }
}

//! A small model that shows a mismatch, in the layout of ONNX's tests.

use std::path::{Path, PathBuf};

use trtforge_formats::Direction;
use trtforge_formats::onnx::{LARGEST_FILE, export};
use trtforge_graph::{DeclaredDim, DeclaredType, Node, Selector};

use super::judge::Case;
use crate::{Error, Named, OutputFile, Result, Settings, ShapeOptions, TensorFiles, TensorFormat};

/// A model that verification fails on, with its inputs and ONNX Runtime's outputs.
pub struct Repro {
    case: Case,
    settings: Settings,
}

impl Repro {
    pub(super) fn new(case: Case, whole: &Settings) -> Self {
        let (mut settings, mut shapes) = (whole.clone(), ShapeOptions::default());
        for input in &case.profiles.span.inputs {
            let name = || input.name.clone();
            shapes
                .shapes
                .extend(input.is_dynamic().then(|| Named { name: name(), value: input.range() }));
            shapes.values.extend(input.value_range().map(|value| Named { name: name(), value }));
        }
        let nodes = || case.model.graph.nodes.iter().flat_map(Node::with_inner_nodes);
        let narrow = |selector: &mut Selector| {
            selector.names.retain(|name| nodes().any(|node| node.name == *name))
        };
        narrow(&mut settings.half.float32);
        settings.fallback.iter_mut().for_each(|fallback| narrow(&mut fallback.keep_out));
        (settings.selection, settings.shapes, settings.calibration) =
            (Default::default(), vec![shapes], None);
        Self { case, settings }
    }

    /// The number of nodes in its main graph.
    pub fn node_count(&self) -> usize {
        self.case.model.graph.nodes.len()
    }

    /// The settings that convert it as the whole model was converted.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Fails unless the folder is new or empty.
    pub fn check_folder(folder: &Path) -> Result<()> {
        match !folder.exists()
            || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none())
        {
            true => Ok(()),
            false => {
                Err(Error::write(folder, "it is in use, and a repro needs a new or empty folder"))
            }
        }
    }

    /// The model's file and the folder of its tensors, in a repro's folder.
    pub fn paths(folder: &Path) -> [PathBuf; 2] {
        ["model.onnx", "test_data_set_0"].map(|name| folder.join(name))
    }

    /// Writes it into a new or empty folder. The model holds its nodes' weights.
    pub fn save(&self, folder: &Path) -> Result<()> {
        Self::check_folder(folder)?;
        let (Case { inputs, expected, .. }, mut model) = (&self.case, self.case.model.clone());
        // ONNX wants a type for each output.
        for (&id, tensor) in self.case.model.graph.outputs.iter().zip(expected) {
            let shape = Some(vec![DeclaredDim::Unknown; tensor.rank()]);
            model[id].declared.get_or_insert(DeclaredType { dtype: tensor.dtype(), shape });
        }
        let [file, data] = Self::paths(folder);
        let sides = [
            (Direction::Input, &model.graph.inputs, inputs),
            (Direction::Output, &model.graph.outputs, expected),
        ];
        for (direction, ids, tensors) in sides {
            TensorFiles::new(&data, TensorFormat::Onnx, direction, &model.names(ids))?
                .write(tensors, &())?;
        }
        let mut exported = export(&model).map_err(Error::Partition)?;
        if exported.size() > LARGEST_FILE {
            let (name, parts) = exported.move_weights_out(|_| "model.data".into());
            OutputFile::write(&folder.join(name), &parts)?;
        }
        OutputFile::write(&file, &[exported.bytes()])
    }
}

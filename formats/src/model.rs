//! Tells the kinds of model file apart.

use std::path::Path;

use trtforge_graph::Model;

use crate::{Parsed, ReadError, in_file, mapped, onnx, tensorflow};

const SAVED_MODEL: &str = "saved_model.pb";
const EXPORT_KERAS: &str = "load it with Keras, call `model.export(FOLDER)`, and give that folder";
const CHECKPOINT: &str = "this is a TensorFlow checkpoint, not a model; \
    restore it in TensorFlow, export a SavedModel, and give that folder";
const TEXT: &str =
    "this is a text protobuf, and only the binary form is read; write it with `as_text=False`";

/// The part of a TensorFlow model to read.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    /// Of a SavedModel. By default `serving_default`, or the only one.
    pub signature: Option<String>,
    /// Of a SavedModel's graph. By default `serve`, or those of the only one.
    pub tags: Vec<String>,
    /// Tensors of a frozen graph, as `node` or `node:1`, besides the placeholders that are needed.
    pub inputs: Vec<String>,
    /// By default its final nodes.
    pub outputs: Vec<String>,
}

/// Reads an ONNX file, a frozen TensorFlow graph or a SavedModel's folder.
///
/// Functions are inlined, nodes are sorted and dead ones dropped. Weights stay in the mapped files.
pub fn read_model(path: &Path) -> Result<Model, ReadError> {
    read_model_part(path, &Selection::default())
}

/// [`read_model`], with a choice of signature, or of inputs and outputs.
pub fn read_model_part(path: &Path, selection: &Selection) -> Result<Model, ReadError> {
    let _span = tracing::debug_span!("read model").entered();
    if path.is_dir() {
        in_file(path, || check_folder(path))?;
        return read_model_part(&path.join(SAVED_MODEL), selection);
    }
    in_file(path, || {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_checkpoint_prefix =
            !path.exists() && path.with_file_name(format!("{name}.index")).exists();
        if is_checkpoint_prefix
            || [".index", ".meta", ".ckpt"].iter().any(|end| name.ends_with(end))
            || name.contains(".data-0")
        {
            return Err(CHECKPOINT.into());
        }
        let file = mapped::map(path)?;
        match &file[..] {
            [] => Err("the file is empty".into()),
            [0x89, b'H', b'D', b'F', ..] => {
                Err(format!("this is a Keras HDF5 file, which holds no graph; {EXPORT_KERAS}"))
            }
            [b'P', b'K', 3, 4, ..] if name.ends_with(".keras") => {
                Err(format!("this is a Keras archive, which holds no graph; {EXPORT_KERAS}"))
            }
            [_, _, _, _, b'T', b'F', b'L', b'3', ..] => {
                Err("this is a TensorFlow Lite model; give the SavedModel that it was made from"
                    .into())
            }
            _ if name.ends_with(".pbtxt") || file.trim_ascii_start().starts_with(b"node {") => {
                Err(TEXT.into())
            }
            _ if name == SAVED_MODEL && file[0] != GRAPH_NODE => {
                tensorflow::read_saved(path, file, selection)
            }
            [GRAPH_NODE, ..] if !name.ends_with(".onnx") => {
                tensorflow::read_frozen(path, file, selection)
            }
            _ if *selection != Selection::default() => {
                Err("--signature, --tags, --input-node and --output-node are for TensorFlow models"
                    .into())
            }
            _ => onnx::read(path, file),
        }
    })
}

/// The first byte of a GraphDef. No field of an ONNX model has this number and type.
const GRAPH_NODE: u8 = 0x0a;

fn check_folder(folder: &Path) -> Parsed<()> {
    let has = |name: &str| folder.join(name).exists();
    Err(match () {
        _ if folder.join(SAVED_MODEL).is_file() => return Ok(()),
        _ if has("saved_model.pbtxt") => TEXT.into(),
        _ if has("checkpoint") || has("variables.index") => CHECKPOINT.into(),
        _ if has("model.weights.h5") => {
            format!("this is a Keras model, which holds no graph; {EXPORT_KERAS}")
        }
        _ => format!(
            "this is a folder without {SAVED_MODEL}; give an ONNX file, a frozen graph or a SavedModel's folder"
        ),
    })
}

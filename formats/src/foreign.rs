//! Files that hold no graph that trtforge reads, each with the way to get one.

use std::io::Cursor;
use std::path::Path;

const EXPORT_KERAS: &str = "load it with Keras, call `model.export(FOLDER)`, and give that folder";
const EXPORT_PYTORCH: &str = "load it in PyTorch, call `torch.onnx.export`, and give the ONNX file";
const CHECKPOINT: &str = "this is a TensorFlow checkpoint, not a model; \
    restore it in TensorFlow, export a SavedModel, and give that folder";
const TEXT: &str =
    "this is a text protobuf, and only the binary form is read; write it with `as_text=False`";
const SAFETENSORS: &str = "this is a safetensors file, which holds weights and no graph; \
    export the model to ONNX with `torch.onnx.export` or `optimum-cli export onnx`";
/// The last bytes of a checkpoint's index.
const TABLE_MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();

/// What a file is by its signature, if that is one of another format.
pub(crate) fn by_content(file: &[u8]) -> Option<String> {
    let is_text_graph = [&b"node {"[..], b"saved_model_schema_version"]
        .iter()
        .any(|start| file.trim_ascii_start().starts_with(start));
    Some(match file {
        [] => "the file is empty".into(),
        [0x89, b'H', b'D', b'F', ..] => {
            format!("this is a Keras HDF5 file, which holds no graph; {EXPORT_KERAS}")
        }
        [b'P', b'K', 3, 4, ..] => archive(file),
        [0x80, 2..=5, ..] => {
            format!("this is a Python pickle, such as PyTorch saves; {EXPORT_PYTORCH}")
        }
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => "this is a NumPy array, not a model".into(),
        [b'G', b'G', b'U', b'F', ..] => {
            "this is a GGUF file, which holds weights and no graph; export its source model to ONNX"
                .into()
        }
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => {
            "this is a TensorFlow Lite model; give the SavedModel that it was made from".into()
        }
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => {
            "this is in ONNX Runtime's own `.ort` format; give the ONNX file that it was made from"
                .into()
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => SAFETENSORS.into(),
        _ if crate::is_plan(file) => "this is a TensorRT engine, not a model".into(),
        _ if is_text_graph => TEXT.into(),
        _ if file.ends_with(&TABLE_MAGIC) => CHECKPOINT.into(),
        _ => return None,
    })
}

fn archive(file: &[u8]) -> String {
    let Ok(archive) = zip::ZipArchive::new(Cursor::new(file)) else {
        return "this is a damaged zip archive, not an ONNX model or a TensorFlow graph".into();
    };
    let has = |end: &str| archive.file_names().any(|name| name.ends_with(end));
    match () {
        _ if has("archive_format") => {
            "this is a PyTorch program; name it `.pt2`, and give it to the command that `pip install trtforge[torch]` installs".into()
        }
        _ if has("data.pkl") => {
            format!("this is a PyTorch file; {EXPORT_PYTORCH}")
        }
        _ if has("model.weights.h5") => {
            format!("this is a Keras archive, which holds no graph; {EXPORT_KERAS}")
        }
        _ if has(".npy") => "this is a NumPy archive, not a model".into(),
        _ => "this is a zip archive; unpack it, and give the model inside".into(),
    }
}

/// What a file that could not be read seems to be by its name. These formats have no signature.
pub(crate) fn by_name(path: &Path) -> Option<String> {
    let name = path.file_name()?.to_string_lossy();
    let is_prefix = !path.exists() && path.with_file_name(format!("{name}.index")).exists();
    let is_part =
        [".index", ".meta"].iter().any(|end| name.ends_with(end)) || name.contains(".data-0");
    match () {
        _ if is_prefix || (is_part && path.exists()) => Some(CHECKPOINT.into()),
        _ if name.ends_with(".pbtxt") && path.exists() => Some(TEXT.into()),
        _ => None,
    }
}

/// What a folder that is no SavedModel holds.
pub(crate) fn folder(folder: &Path) -> String {
    let has = |name: &str| folder.join(name).exists();
    match () {
        _ if has("saved_model.pbtxt") => TEXT.into(),
        _ if has("checkpoint") || has("variables.index") => CHECKPOINT.into(),
        _ if has("model.weights.h5") => {
            format!("this is a Keras model, which holds no graph; {EXPORT_KERAS}")
        }
        _ => "this is a folder without saved_model.pb; give an ONNX file, a frozen graph or a \
              SavedModel's folder"
            .into(),
    }
}

//! Reads `.safetensors` files, in which checkpoints and LoRAs are published.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use trtforge_tensor::{DType, Tensor};

use crate::{ReadError, in_file, mapped};

/// A file's tensors and its metadata, each by name.
pub type Checkpoint = (BTreeMap<String, Tensor>, BTreeMap<String, String>);

fn dtype_of(stored: Dtype) -> Option<DType> {
    let name = match stored {
        Dtype::BF16 => "bfloat16".into(),
        Dtype::BOOL => "bool".into(),
        Dtype::F8_E4M3 => "float8e4m3fn".into(),
        Dtype::F8_E5M2 => "float8e5m2".into(),
        _ => format!("{stored:?}").replace('F', "float").replace('I', "int").replace('U', "uint"),
    };
    name.parse().ok()
}

/// The tensors stay in the mapped file.
pub fn read_safetensors(path: &Path) -> Result<Checkpoint, ReadError> {
    in_file(path, || {
        let file = mapped::map(path)?;
        let (header_size, header) = SafeTensors::read_metadata(&file)
            .map_err(|error| format!("this is no whole safetensors file: {error}"))?;
        let data = file.slice(size_of::<u64>() + header_size..);
        let tensors = header.tensors().into_iter().map(|(name, info)| {
            let dtype = dtype_of(info.dtype)
                .ok_or(format!("`{name}` has the unknown type {:?}", info.dtype))?;
            let bytes = data.slice(info.data_offsets.0..info.data_offsets.1);
            let tensor = Tensor::from_bytes(dtype, info.shape.clone(), bytes);
            Ok((name, tensor.map_err(|error| error.to_string())?))
        });
        let metadata = header.metadata().clone().into_iter().flatten().collect();
        Ok((tensors.collect::<Result<_, String>>()?, metadata))
    })
}

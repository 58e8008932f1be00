//! The values of trtexec's options.

use crate::{DType, TacticSource};

pub fn amount(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number| (0.0..=1e15).contains(number))
        .ok_or_else(|| format!("`{text}` is not a number of 0 or more"))
}

/// -1 is for ever.
pub fn duration(text: &str) -> Result<f64, String> {
    if text.parse() == Ok(-1.0) { Ok(f64::INFINITY) } else { amount(text) }
}

pub fn bytes(text: &str) -> Result<u64, String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let shift = match &*text[number.len()..].to_uppercase() {
        "B" => 0,
        "K" | "KIB" => 10,
        "" | "M" | "MIB" => 20,
        "G" | "GIB" => 30,
        unit => return Err(format!("`{unit}` is not one of the units B, K, M and G")),
    };
    Ok((amount(number)? * f64::from(1 << shift)) as u64)
}

pub fn workspace_pool(text: &str) -> Result<u64, String> {
    match text.strip_prefix("workspace:").filter(|size| !size.contains(',')) {
        Some(size) => bytes(size),
        None => {
            Err("only the pool `workspace` exists here; limit that alone, as in workspace:1024"
                .into())
        }
    }
}

pub fn percentile(text: &str) -> Result<f64, String> {
    amount(text)
        .ok()
        .filter(|&percent| percent <= 100.0)
        .ok_or("a percentile is from 0 to 100".into())
}

/// A type for all of the inputs or outputs, or one for each. `None` keeps the model's.
#[derive(Clone, Debug, PartialEq)]
pub struct IoFormats(pub Vec<Option<DType>>);

/// `fp16:chw,int32:chw`, or without the types as in TensorRT 11. Of layouts joined by `+`, any will do.
pub fn io_formats(text: &str) -> Result<IoFormats, String> {
    let format = |format: &str| {
        let (name, layouts) =
            format.split_once(':').map_or((None, format), |(name, rest)| (Some(name), rest));
        if !layouts.split('+').any(|layout| layout == "chw") {
            return Err(format!(
                "inputs and outputs are linear; write `chw` in place of `{layouts}`"
            ));
        }
        name.map(|name| match name {
            "fp32" => Ok(DType::Float32),
            "fp16" => Ok(DType::Float16),
            "bf16" => Ok(DType::BFloat16),
            "int32" => Ok(DType::Int32),
            "int64" => Ok(DType::Int64),
            "uint8" => Ok(DType::UInt8),
            "bool" => Ok(DType::Bool),
            _ => Err(format!(
                "the types are fp32, fp16, bf16, int32, int64, uint8 and bool; `{name}` needs a scale, so give the model itself that type"
            )),
        })
        .transpose()
    };
    text.to_lowercase().split(',').map(format).collect::<Result<_, _>>().map(IoFormats)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tactics {
    pub excluded: Vec<TacticSource>,
    /// The libraries that only earlier versions of TensorRT took kernels from.
    pub retired: Vec<String>,
}

/// `-JIT_CONVOLUTIONS,+CUBLAS`. Every source is on by default.
pub fn tactics(text: &str) -> Result<Tactics, String> {
    let mut tactics = Tactics::default();
    for item in text.split(',') {
        let name = item
            .strip_prefix(['+', '-'])
            .ok_or_else(|| format!("`{item}` needs + or - in front"))?;
        match name.parse::<TacticSource>() {
            Ok(source) => {
                tactics.excluded.retain(|&other| other != source);
                tactics.excluded.extend(item.starts_with('-').then_some(source));
            }
            _ if ["cublas", "cublaslt", "cudnn"]
                .contains(&&*name.to_lowercase().replace('_', "")) =>
            {
                tactics.retired.push(name.into())
            }
            _ => {
                return Err(format!(
                    "`{name}` is neither EDGE_MASK_CONVOLUTIONS nor JIT_CONVOLUTIONS"
                ));
            }
        }
    }
    Ok(tactics)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_in_powers_of_two() {
        let sizes =
            ["workspace:2", "workspace:1.5G", "workspace:4KiB", "workspace:7B"].map(workspace_pool);
        assert_eq!(sizes, [2 << 20, 3 << 29, 4096, 7].map(Ok));
        for bad in
            ["dlaSRAM:1", "workspace:1,dlaSRAM:1", "workspace:-1", "workspace:1T", "workspace:"]
        {
            assert!(workspace_pool(bad).is_err(), "{bad}");
        }
    }
}

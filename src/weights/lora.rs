//! Low-rank adapters, as PEFT and diffusers save them: `weight + scale · alpha / rank · up · down`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};
use trtforge_formats::{ReadError, read_safetensors};
use trtforge_graph::SourceFile;
use trtforge_layers::{LayerKind, MatrixOperation};
use trtforge_tensor::{DType, ShapeText, Tensor};

use super::Slots;
use crate::{Error, Result};

/// How the names of a layer's down, up and alpha tensors end.
const ENDS: [&[&str]; 3] = [
    &[
        ".lora_A.weight",
        ".lora_A.default.weight",
        ".lora.down.weight",
        ".lora_down.weight",
        ".lora_linear_layer.down.weight",
    ],
    &[
        ".lora_B.weight",
        ".lora_B.default.weight",
        ".lora.up.weight",
        ".lora_up.weight",
        ".lora_linear_layer.up.weight",
    ],
    &[".alpha"],
];
/// What PEFT, and diffusers for each part of a pipeline, put before a layer's name.
const PREFIXES: [&str; 6] = [
    "base_model.model.",
    "unet.",
    "transformer.",
    "text_encoder.",
    "text_encoder_2.",
    "text_encoder_3.",
];

/// A LoRA in PEFT's or diffusers' format.
#[derive(Clone)]
pub struct Lora {
    /// The factor of its change.
    pub scale: f32,
    tensors: BTreeMap<String, Tensor>,
    /// PEFT's `LoraConfig`. Diffusers has each key after the name of a part.
    config: Map<String, Value>,
    pub(super) files: Vec<SourceFile>,
}

/// By a layer's name, its tensors in the order of [`ENDS`].
type Layers<'l> = BTreeMap<&'l str, [Option<&'l Tensor>; 3]>;

impl Lora {
    /// From a state dict. A layer with no `alpha` in it has its rank as that.
    pub fn new(tensors: BTreeMap<String, Tensor>, scale: f32) -> Self {
        Self { scale, tensors, config: Map::new(), files: Vec::new() }
    }

    /// Reads a `.safetensors` file, or the folder that PEFT or diffusers saved, with its configuration.
    pub fn read(path: impl AsRef<Path>, scale: f32) -> Result<Self> {
        let saved = ["adapter_model.safetensors", "pytorch_lora_weights.safetensors"];
        let file =
            saved.map(|name| path.as_ref().join(name)).into_iter().find(|file| file.is_file());
        if file.is_none() && path.as_ref().is_dir() {
            let problem = format!("the folder of a LoRA holds {}", saved.join(" or "));
            return Err(ReadError { path: path.as_ref().into(), problem }.into());
        }
        let path = &file.unwrap_or(path.as_ref().into());
        let (beside, source) = (path.with_file_name("adapter_config.json"), SourceFile::at(path));
        let (tensors, mut metadata) = read_safetensors(path)?;
        let (place, text) = match metadata.remove("lora_adapter_metadata") {
            None if beside.is_file() => (&beside, crate::tokenizer::read_text(&beside)?),
            text => (path, text.unwrap_or("{}".into())),
        };
        let config = serde_json::from_str(&text).map_err(|error| ReadError {
            path: place.clone(),
            problem: format!("the LoRA's configuration is no JSON object: {error}"),
        })?;
        Ok(Self { scale, tensors, config, files: vec![source] })
    }

    fn layers(&self) -> Result<Layers<'_>> {
        let mut layers = Layers::new();
        for (name, tensor) in &self.tensors {
            let role = |(role, ends): (usize, &&[&str])| {
                Some((role, ends.iter().find_map(|end| name.strip_suffix(end))?))
            };
            let Some((role, layer)) = ENDS.iter().enumerate().find_map(role) else {
                return Err(Error::Refit(format!(
                    "`{name}` is no tensor of a plain LoRA in PEFT's or diffusers' format"
                )));
            };
            layers.entry(layer).or_default()[role] = Some(tensor);
        }
        Ok(layers)
    }

    /// A file may adapt several parts of a pipeline, of which the model is one.
    pub(super) fn merge_into(&self, slots: &mut Slots) -> Result<()> {
        let layers = self.layers()?;
        let is_known = |layer: &str| slots.places.contains_key(&format!("{layer}.weight"));
        let part = |prefix: &'static str| {
            let part = layers
                .iter()
                .filter_map(|(name, parts)| Some((name.strip_prefix(prefix)?, *parts)));
            Some((prefix, Layers::from_iter(part)))
                .filter(|(_, part)| part.keys().any(|name| is_known(name)))
        };
        let parts = Vec::from_iter([""].into_iter().chain(PREFIXES).filter_map(part));
        let (prefix, part) = match &parts[..] {
            [only] => only,
            [] => {
                let first =
                    layers.keys().next().ok_or(Error::Refit("the LoRA has no tensors".into()))?;
                return Err(Error::Refit(format!(
                    "the LoRA adapts `{first}`, and no layer that the model has"
                )));
            }
            [(first, _), (second, _), ..] => {
                return Err(Error::Refit(format!(
                    "the LoRA's parts `{first}` and `{second}` both fit the model; give the tensors of one"
                )));
            }
        };
        if let Some(name) = part.keys().find(|name| !is_known(name)) {
            return Err(Error::Refit(format!(
                "the LoRA adapts `{name}`, and the model has no `{name}.weight`"
            )));
        }
        for (layer, parts) in part {
            let Some(weight) = slots.weight(&format!("{layer}.weight")) else { continue };
            *weight = self
                .merged(weight, (prefix, layer), parts)
                .map_err(|problem| Error::Refit(format!("the LoRA's `{layer}` {problem}")))?;
        }
        Ok(())
    }

    fn merged(
        &self,
        weight: &Tensor,
        (prefix, layer): (&str, &str),
        parts: &[Option<&Tensor>; 3],
    ) -> std::result::Result<Tensor, String> {
        let setting =
            |key: &str| self.config.get(&format!("{prefix}{key}")).or(self.config.get(key));
        let [Some(down), Some(up), alpha] = *parts else {
            return Err("lacks one of its two matrices".into());
        };
        let (rank, outputs) =
            (down.shape().first().copied().unwrap_or(0), up.shape().first().copied().unwrap_or(0));
        let is_transposed = setting("fan_in_fan_out") == Some(&Value::Bool(true));
        let change = [&[outputs], down.shape().get(1..).unwrap_or_default()].concat();
        let mut wanted = weight.shape().to_vec();
        if is_transposed {
            wanted.reverse();
        }
        let are_floats = [weight, down, up].iter().all(|x| x.dtype().is_float());
        if rank == 0 || up.len() != outputs * rank || change != wanted || !are_floats {
            let [up, down, weight] =
                [up, down, weight].map(|x| format!("{}{}", x.dtype(), ShapeText(x.shape())));
            return Err(format!(
                "multiplies {up} by {down}, which does not fit the model's {weight}"
            ));
        }
        // As in PEFT, a pattern matches the end of a name.
        let matches = |pattern: &String| {
            regex::Regex::new(&format!(r"^(.*\.)?({pattern})$"))
                .is_ok_and(|whole| whole.is_match(layer))
        };
        let patterns = setting("alpha_pattern").and_then(Value::as_object).into_iter().flatten();
        let configured = patterns
            .filter(|(pattern, _)| matches(pattern))
            .map(|(_, alpha)| alpha)
            .chain(setting("lora_alpha"))
            .next();
        let alpha = alpha
            .and_then(|alpha| alpha.to_f64().first().copied())
            .or(configured.and_then(Value::as_f64));
        let divisor = if setting("use_rslora") == Some(&Value::Bool(true)) {
            (rank as f64).sqrt()
        } else {
            rank as f64
        };
        let factor = self.scale * (alpha.unwrap_or(rank as f64) / divisor) as f32;
        if !factor.is_finite() {
            return Err(format!("has the scale {factor}"));
        }
        let (up, down) = (up.reshaped(&[outputs, rank]), down.reshaped(&[rank, down.len() / rank]));
        let (inputs, operation) = match is_transposed {
            true => (vec![weight.clone(), down, up], MatrixOperation::Transpose),
            false => (vec![weight.clone(), up, down], MatrixOperation::None),
        };
        let step = format!("Lora {factor:?} {operation:?}");
        Ok(Tensor::from_step(weight.dtype(), weight.shape(), step, inputs, move |x| {
            let [left, right] = [&x[1], &x[2]].map(|matrix| matrix.cast(DType::Float32));
            let product = trtforge_eval::evaluate(
                &LayerKind::MatrixMultiply(operation, operation),
                &[Some(&left), Some(&right)],
            );
            let product = product.expect("the shapes were checked").remove(0);
            let sums = x[0]
                .to_f32()
                .iter()
                .zip(&*product.to_f32())
                .map(|(own, term)| own + factor * term)
                .collect();
            Tensor::from_f32(x[0].dtype(), x[0].shape(), sums)
        }))
    }
}

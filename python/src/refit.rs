//! The weights and the LoRAs of a refit, as Python gives them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use trtforge::{Lora, Refit, Tensor, Weights};

use crate::observer::released;
use crate::tensors::Packed;

#[derive(FromPyObject)]
enum Place {
    Tensors(Vec<String>, Vec<Packed>),
    File(PathBuf),
}

/// The weights, and each LoRA with its scale.
#[derive(FromPyObject)]
pub struct Change(Option<Place>, Vec<(Place, f32)>);

fn named(names: Vec<String>, tensors: Vec<Packed>) -> PyResult<BTreeMap<String, Tensor>> {
    Ok(names.into_iter().zip(Packed::all(tensors)?).collect())
}

impl Change {
    pub fn read(self, py: Python) -> PyResult<Refit> {
        let weights = self.0.map(|place| match place {
            Place::Tensors(names, tensors) => {
                Ok(Weights::Named(named(names, tensors)?, Vec::new()))
            }
            Place::File(path) => released(py, || Weights::read(path)),
        });
        let loras = self.1.into_iter().map(|(place, scale)| match place {
            Place::Tensors(names, tensors) => Ok(Lora::new(named(names, tensors)?, scale)),
            Place::File(path) => released(py, || Lora::read(path, scale)),
        });
        Ok(Refit { weights: weights.transpose()?, loras: loras.collect::<PyResult<_>>()? })
    }
}

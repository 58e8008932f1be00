//! TensorRT has several ways to say some things, and the layer network has one.

use std::sync::Arc;

use trtforge_layers::{
    GatherMode, Layer, LayerKind, Network, Reshape, Shuffle, Slice, TensorId, TensorType,
};
use trtforge_tensor::{DType, Tensor};
use trtforge_trt_sys::TrtLayerParams;

use crate::codes::{LayerType, lengths};

/// Adds the layers that another one needs before it.
struct Helpers<'n> {
    network: &'n mut Network,
    source: Arc<str>,
}

impl Helpers<'_> {
    fn add(&mut self, kind: LayerKind, inputs: &[TensorId]) -> TensorId {
        let (inputs, source) = (inputs.iter().copied().map(Some).collect(), self.source.clone());
        let mut layer = Layer { kind, inputs, outputs: Vec::new(), source };
        let types = self.network.infer_outputs(&layer, &|_| None).expect("TensorRT took the layer");
        layer.outputs.extend(types.into_iter().map(|ty| self.network.add_tensor(ty)));
        self.network.layers.push_mut(layer).outputs[0]
    }

    fn constant(&mut self, tensor: Tensor) -> TensorId {
        self.add(LayerKind::Constant(tensor), &[])
    }

    fn axes(&self, id: Option<TensorId>, rank: usize) -> Option<Vec<usize>> {
        let layer =
            self.network.layers.iter().rfind(|layer| layer.outputs.first() == id.as_ref())?;
        let LayerKind::Constant(axes) = &layer.kind else { return None };
        Some(axes.to_i64().iter().map(|axis| axis.rem_euclid(rank as i64) as usize).collect())
    }

    /// These elements of two vectors that are joined.
    fn picked(&mut self, vectors: [TensorId; 2], indices: impl Iterator<Item = usize>) -> TensorId {
        let vectors = vectors.map(|vector| self.add(LayerKind::Cast(DType::Int64), &[vector]));
        let joined = self.add(LayerKind::Concatenation { axis: 0 }, &vectors);
        let indices = self.constant(Tensor::vector(indices.map(|index| index as i64).collect()));
        self.add(
            LayerKind::Gather { mode: GatherMode::Default, axis: 0, batch_dims: 0 },
            &[joined, indices],
        )
    }

    fn squeeze_or_unsqueeze(&mut self, layer: &mut Layer) -> Option<()> {
        let (x, result): (_, &TensorType) = (layer.inputs[0]?, &self.network[layer.outputs[0]]);
        let (from, to) = (self.network[x].shape.len(), result.shape.len());
        let (reshape, shape) = match result.fixed_shape() {
            Some(shape) => (Reshape::To(shape.iter().map(|&length| length as i64).collect()), None),
            None => {
                let (axes, mut kept) = (self.axes(layer.inputs[1], from.max(to))?, 0..);
                let vectors =
                    [self.add(LayerKind::Shape, &[x]), self.constant(Tensor::vector(vec![1i64]))];
                let indices: Vec<_> = match to < from {
                    true => (0..from).filter(|axis| !axes.contains(axis)).collect(),
                    false => (0..to)
                        .filter_map(
                            |axis| if axes.contains(&axis) { Some(from) } else { kept.next() },
                        )
                        .collect(),
                };
                (Reshape::Input, Some(self.picked(vectors, indices.into_iter())))
            }
        };
        layer.kind = LayerKind::Shuffle(Shuffle { reshape, ..Shuffle::default() });
        layer.inputs = [x].into_iter().chain(shape).map(Some).collect();
        Some(())
    }

    /// Gives a slice of some axes a range for every axis.
    fn slice_of_axes(&mut self, layer: &mut Layer, slice: &Slice, listed: &[i64]) -> Option<()> {
        let x = layer.inputs[0]?;
        let rank = self.network[x].shape.len();
        layer.inputs.resize(6, None);
        let axes = match layer.inputs.pop()? {
            None => listed.iter().map(|axis| axis.rem_euclid(rank as i64) as usize).collect(),
            input => self.axes(input, rank)?,
        };
        let [zeros, ones] =
            [0i64, 1].map(|number| self.constant(Tensor::vector(vec![number; rank])));
        let whole = [zeros, self.add(LayerKind::Shape, &[x]), ones];
        for (index, parameter) in [&slice.start, &slice.size, &slice.stride].into_iter().enumerate()
        {
            let given = layer.inputs[index + 1]
                .or_else(|| Some(self.constant(Tensor::vector(parameter.clone()?))))?;
            let indices = (0..rank).map(|axis| {
                axes.iter().position(|&other| other == axis).map_or(axis, |place| rank + place)
            });
            layer.inputs[index + 1] = Some(self.picked([whole[index], given], indices));
        }
        while layer.inputs.pop_if(|last| last.is_none()).is_some() {}
        layer.kind = LayerKind::Slice(Slice {
            start: None,
            size: None,
            stride: None,
            outside: slice.outside,
        });
        Some(())
    }

    fn fill(
        &mut self,
        layer: &mut Layer,
        params: &TrtLayerParams,
        dtype: DType,
        beta_shape: &[usize],
    ) {
        let shape = Tensor::vector(lengths(&params.size).unwrap_or_default().to_vec());
        let parameters = [
            shape,
            Tensor::scalar(params.alpha).cast(dtype),
            Tensor::new(beta_shape, vec![params.beta]).cast(dtype),
        ];
        layer.inputs.resize(3, None);
        for (input, tensor) in layer.inputs.iter_mut().zip(parameters) {
            input.get_or_insert_with(|| self.constant(tensor));
        }
    }
}

/// Appends a layer that was read back. `None` if the layer network has no form for it.
pub(super) fn add_equivalent(
    network: &mut Network,
    mut layer: Layer,
    params: &TrtLayerParams,
) -> Option<()> {
    let listed_axes = lengths(&params.before).unwrap_or_default();
    let mut helpers = Helpers { network, source: layer.source.clone() };
    match (LayerType::from_repr(params.kind)?, layer.kind.clone()) {
        (LayerType::AttentionOutput, _) => {
            let layers = &mut helpers.network.layers;
            let first_half = layers
                .iter()
                .rposition(|other| other.outputs.first() == layer.inputs[0].as_ref())?;
            let Layer { kind, mut inputs, .. } = layers.remove(first_half);
            while inputs.pop_if(|last| last.is_none()).is_some() {}
            (layer.kind, layer.inputs) = (kind, inputs);
        }
        (LayerType::Squeeze | LayerType::Unsqueeze, _) => {
            helpers.squeeze_or_unsqueeze(&mut layer)?
        }
        (_, LayerKind::Slice(slice)) if layer.inputs.len() > 5 || !listed_axes.is_empty() => {
            helpers.slice_of_axes(&mut layer, &slice, listed_axes)?
        }
        (_, LayerKind::Fill(dtype)) => helpers.fill(&mut layer, params, dtype, &[1]),
        (_, LayerKind::Random(_)) => helpers.fill(&mut layer, params, DType::Float32, &[]),
        _ => {}
    }
    network.layers.push(layer);
    Some(())
}

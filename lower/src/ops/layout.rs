//! Operations that change a tensor's shape or the order of its axes.

use trtforge_layers::{LayerKind, MAX_RANK, Reshape, Shuffle};
use trtforge_tensor::{Dim, ShapeText, Tensor};

use crate::value::Content;
use crate::{Builder, Result, Value, invalid, require};

/// How a shuffle's output is made from its input, so that a chain of shuffles becomes one layer.
struct View {
    base: Value,
    first: Vec<usize>,
    /// The new shape, and the permutation that is applied after the reshape.
    reshaped: Option<(Vec<Dim>, Vec<usize>)>,
}

fn permuted<T: Clone>(items: &[T], order: &[usize]) -> Vec<T> {
    order.iter().map(|&axis| items[axis].clone()).collect()
}

fn unless_identity(order: &[usize]) -> Option<Vec<usize>> {
    (!order.is_sorted()).then(|| order.to_vec())
}

/// Writes the shape `to` with TensorRT's placeholders, 0 (copy the dimension) and -1 (infer it),
/// which saves the layers that would compute the shape.
fn with_placeholders(from: &[Dim], to: &[Dim]) -> Option<Vec<i64>> {
    let spelled: Vec<i64> = (0..to.len())
        .map(|axis| {
            to[axis].fixed().unwrap_or(if from.get(axis) == Some(&to[axis]) { 0 } else { -1 })
        })
        .collect();
    let others_positive =
        || to.iter().zip(&spelled).all(|(dim, &spelled)| spelled == -1 || dim.is_at_least(1));
    let usable = match spelled.iter().filter(|&&spelled| spelled == -1).count() {
        0 => to.iter().all(|dim| *dim != 0),
        1 => others_positive(),
        _ => false,
    };
    usable.then_some(spelled)
}

impl Builder {
    fn view_of(&self, x: &Value) -> Option<View> {
        let (LayerKind::Shuffle(layer), mut inputs) = self.producer(x)? else { return None };
        // A cast between two types with one carrier adds no layer, so one tensor can have either type.
        let base = inputs.swap_remove(0).relabelled(x.dtype);
        let first = layer.first.unwrap_or((0..base.rank()).collect());
        let second = layer.second.unwrap_or((0..x.rank()).collect());
        if layer.reshape == Reshape::Keep {
            return Some(View { base, first: permuted(&first, &second), reshaped: None });
        }
        let mut shape = x.shape.to_vec();
        second.iter().zip(x.shape()).for_each(|(&axis, dim)| shape[axis] = dim.clone());
        Some(View { base, first, reshaped: Some((shape, second)) })
    }

    fn shuffle(&self, mut view: View) -> Result<Value> {
        let from = permuted(&view.base.shape, &view.first);
        if let Some((_, second)) = view.reshaped.take_if(|(shape, _)| *shape == from) {
            view.first = permuted(&view.first, &second);
        }
        let mut layer = Shuffle { first: unless_identity(&view.first), ..Shuffle::default() };
        let mut shape_input = None;
        if let Some((shape, second)) = &view.reshaped {
            layer.second = unless_identity(second);
            (layer.reshape, layer.zero_is_placeholder) =
                match (Dim::all_fixed(shape), with_placeholders(&from, shape)) {
                    (Some(fixed), _) => (Reshape::To(fixed), false),
                    (None, Some(spelled)) => (Reshape::To(spelled), true),
                    (None, None) => (Reshape::Input, false),
                };
            shape_input = (layer.reshape == Reshape::Input).then(|| Value::from_dims(shape));
        } else if layer.first.is_none() {
            return Ok(view.base);
        }
        view.base = self.moved(&view.base)?.relabelled(view.base.dtype);
        let inputs: Vec<&Value> = [&view.base].into_iter().chain(&shape_input).collect();
        let mut result = self.layer(LayerKind::Shuffle(layer), &inputs)?;
        // The rules infer less of a dimension that is spelled -1.
        if let Some((id, (shape, second))) = result.tensor_id().zip(view.reshaped) {
            result.shape = permuted(&shape, &second).into();
            self.network_mut().tensors[id.index()].shape = result.shape.to_vec();
        }
        Ok(result)
    }

    /// Reshapes `x`. Every dimension in `shape` is literal: 0 and -1 are not placeholders.
    pub fn reshape(&self, x: &Value, shape: &[Dim]) -> Result<Value> {
        let early = (x.shape() != shape).then(|| self.reshape_before_transpose(x, shape));
        early.flatten().unwrap_or_else(|| self.plain_reshape(x, shape))
    }

    pub(crate) fn plain_reshape(&self, x: &Value, shape: &[Dim]) -> Result<Value> {
        if x.shape() == shape {
            return Ok(x.clone());
        }
        let fits = !x.volume().differs_from(shape.iter().product::<Dim>())
            && !shape.iter().any(|dim| dim.is_at_most(-1));
        require!(fits, "{x} cannot be reshaped to {}", ShapeText(shape));
        if let Content::Table(table) = &x.content {
            return self.reshape_table(x, table, shape);
        }
        if x.rank().max(shape.len()) > MAX_RANK
            && (x.constant().is_none() || Dim::all_fixed(shape).is_none())
        {
            return self.reshape_high_rank(x, shape);
        }
        if x.is_padded() || shape.iter().any(|dim| self.is_from_data(dim)) {
            return self.reshape_padded(x, shape);
        }
        let fixed: Option<Vec<_>> =
            shape.iter().map(|dim| usize::try_from(dim.fixed()?).ok()).collect();
        if let (Some(tensor), Some(fixed)) = (x.constant(), fixed) {
            // Reshape a constant without a layer, so that weights of any type are not copied.
            return match Tensor::size_in_bytes(x.dtype, &fixed) {
                Ok(_) => Ok(tensor.reshaped(&fixed).into()),
                Err(error) => invalid!("{error}"),
            };
        }
        let mergeable = self
            .view_of(x)
            .filter(|view| view.reshaped.as_ref().is_none_or(|(_, second)| second.is_sorted()));
        let (base, first) = mergeable
            .map_or_else(|| (x.clone(), (0..x.rank()).collect()), |view| (view.base, view.first));
        self.shuffle(View {
            base,
            first,
            reshaped: Some((shape.to_vec(), (0..shape.len()).collect())),
        })
    }

    /// Axis `i` of the result is axis `order[i]` of `x`.
    pub fn transpose(&self, x: &Value, order: &[usize]) -> Result<Value> {
        let is_permutation =
            order.len() == x.rank() && (0..x.rank()).all(|axis| order.contains(&axis));
        require!(is_permutation, "{order:?} is not a permutation of the axes of {x}");
        if x.rank() > MAX_RANK {
            return self.transpose_high_rank(x, order);
        }
        if self.keeps_float64(x.dtype) {
            return self.transpose_float64(x, order);
        }
        if x.is_padded() {
            return self.transpose_padded(x, order);
        }
        let mut view = self.view_of(x).unwrap_or_else(|| View {
            base: x.clone(),
            first: (0..x.rank()).collect(),
            reshaped: None,
        });
        let last = view.reshaped.as_mut().map_or(&mut view.first, |(_, second)| second);
        *last = permuted(last, order);
        self.shuffle(view)
    }

    /// Takes one axis out and puts it back at another position.
    pub fn move_axis(&self, x: &Value, from: usize, to: usize) -> Result<Value> {
        self.transpose(x, &x.order_moving(from, to)?)
    }

    /// Replaces a range of axes by others of the same volume.
    pub fn reshape_axes(
        &self,
        x: &Value,
        axes: std::ops::Range<usize>,
        lengths: &[Dim],
    ) -> Result<Value> {
        require!(axes.start <= axes.end && axes.end <= x.rank(), "{x} has too few axes");
        self.reshape(x, &[&x.shape[..axes.start], lengths, &x.shape[axes.end..]].concat())
    }

    /// Merges a range of axes into one.
    pub fn merge_axes(&self, x: &Value, axes: std::ops::Range<usize>) -> Result<Value> {
        let merged = x.shape.get(axes.clone()).unwrap_or_default().iter().product();
        self.reshape_axes(x, axes, &[merged])
    }

    pub fn flatten(&self, x: &Value) -> Result<Value> {
        self.reshape(x, &[x.volume()])
    }

    /// Prepends dimensions of 1 until `x` has this rank.
    pub fn with_rank(&self, x: &Value, rank: usize) -> Result<Value> {
        require!(x.rank() <= rank, "{x} has more than {rank} axes");
        self.reshape_axes(x, 0..0, &vec![Dim::from(1); rank - x.rank()])
    }

    /// Reshapes a vector to lie along one of `rank` axes, so that it broadcasts over the others.
    pub fn along(&self, vector: &Value, axis: usize, rank: usize) -> Result<Value> {
        require!(axis < rank, "a tensor of rank {rank} has no axis {axis}");
        let mut shape = vec![Dim::from(1); rank];
        shape[axis] = vector.volume();
        self.reshape(vector, &shape)
    }

    /// Inserts dimensions of 1. `axes` are positions in the result.
    pub fn unsqueeze(&self, x: &Value, axes: &[usize]) -> Result<Value> {
        let mut dims = x.shape.iter().cloned();
        let shape: Option<Vec<Dim>> = (0..x.rank() + axes.len())
            .map(|axis| if axes.contains(&axis) { Some(1.into()) } else { dims.next() })
            .collect();
        let Some(shape) = shape else { invalid!("{x} cannot get new axes at {axes:?}") };
        self.reshape(x, &shape)
    }

    pub fn squeeze(&self, x: &Value, axes: &[usize]) -> Result<Value> {
        let removable = |&axis: &usize| x.shape.get(axis).is_some_and(|dim| !dim.differs_from(1));
        require!(
            axes.iter().all(removable),
            "the axes {axes:?} of {x} do not all have dimension 1"
        );
        let kept =
            (0..x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| x.shape[axis].clone());
        // TensorRT computes the shapes of a branch that is not taken too, so they must be valid.
        let size = |axis| if axes.contains(&axis) { 1.into() } else { x.shape[axis].clone() };
        let sizes: Vec<_> = (0..x.rank()).map(size).collect();
        let x = if self.is_in_region() { &self.resized(x, &sizes)? } else { x };
        self.reshape(x, &kept.collect::<Vec<_>>())
    }

    pub fn concat(&self, parts: &[Value], axis: usize) -> Result<Value> {
        require!(!parts.is_empty(), "there is nothing to concatenate");
        let filled: Vec<&Value> =
            parts.iter().filter(|part| part.shape.get(axis).is_none_or(|dim| *dim != 0)).collect();
        match filled[..] {
            [] => Ok(parts[0].clone()),
            [only] => Ok(only.clone()),
            _ => self.layer(LayerKind::Concatenation { axis }, &filled),
        }
    }

    /// Concatenates along a new axis.
    pub fn stack(&self, parts: &[Value], axis: usize) -> Result<Value> {
        self.concat(
            &parts.iter().map(|part| self.unsqueeze(part, &[axis])).collect::<Result<Vec<_>>>()?,
            axis,
        )
    }
}

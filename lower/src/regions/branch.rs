//! Conditionals.

use rustc_hash::FxHashMap;
use trtforge_layers::{LayerKind, Region, SampleMode};
use trtforge_tensor::{Dim, Symbol};

use super::witness::substituted;
use crate::value::Content;
use crate::{Builder, Result, Span, Value, require};

/// A conditional that is being built.
pub struct Branch<'b> {
    pub(crate) builder: &'b Builder,
    pub(crate) region: Region,
    pub(crate) condition: Value,
    pub(crate) first_layer: usize,
    /// The symbols that a branch has in place of the model's, with those; see [`Branch::side`].
    pub(super) stand_ins: Vec<(Symbol, Dim)>,
}

impl Drop for Branch<'_> {
    fn drop(&mut self) {
        self.builder.close_region(self.region);
    }
}

impl Builder {
    /// Starts a conditional on a boolean of one element.
    pub fn branch(&self, condition: &Value) -> Result<Branch<'_>> {
        let condition = self.reshape(condition, &[])?;
        let tested = self.buildable_condition(&condition)?;
        let mut branch = Branch {
            builder: self,
            region: self.open_region(false).region,
            condition,
            first_layer: 0,
            stand_ins: Vec::new(),
        };
        self.layer_outputs(LayerKind::Condition(branch.region), &[Some(&tested)])?;
        let mut emitter = self.emitter.borrow_mut();
        emitter.guards_divisors = true;
        branch.first_layer = emitter.network.layers.len();
        Ok(branch)
    }

    /// The dimension that is `then` if the condition holds, or else `otherwise`. `size` is at least either.
    fn chosen_length(
        &self,
        condition: &Value,
        [then, otherwise]: &[Dim; 2],
        size: &Dim,
    ) -> Result<Dim> {
        let holds = condition.known_elements().and_then(|mut elements| elements.pop());
        if let Some(chosen) = holds.map(|holds| holds.select(then, otherwise).max(0))
            && !self.is_from_data(&chosen)
        {
            return Ok(chosen);
        }
        let chosen = self.select(condition, Value::from_dim(then), Value::from_dim(otherwise))?;
        self.new_length(&chosen, then.bounds().hull(otherwise.bounds()), size.clone())
    }
}

impl Branch<'_> {
    /// Passes a value into one branch, so that the layers that depend on it run only in that
    /// branch.
    pub fn enter(&self, value: &Value) -> Result<Value> {
        let buffer = value.buffer();
        match buffer.content {
            Content::Computed(_) => {
                let mut entered =
                    self.builder.layer(LayerKind::ConditionalInput(self.region), &[buffer])?;
                entered.shape =
                    if value.is_padded() { buffer.shape.clone() } else { entered.shape };
                Ok(value.in_buffer(entered))
            }
            _ => Ok(value.clone()),
        }
    }

    /// The results of whichever branch is taken, which have the same ranks in both.
    pub(super) fn join_tensors(self, then: &[Value], otherwise: &[Value]) -> Result<Vec<Value>> {
        require!(
            then.len() == otherwise.len(),
            "its branches have {} and {} outputs",
            then.len(),
            otherwise.len()
        );
        let b = self.builder;
        let lengths = |(x, y): (&Value, &Value)| -> Vec<_> {
            let when_taken = |dim| substituted(dim, &self.stand_ins);
            x.shape.iter().zip(y.shape()).map(|(a, b)| [a, b].map(when_taken)).collect()
        };
        let shapes: Vec<_> = then.iter().zip(otherwise).map(lengths).collect();
        // A dimension that data decides within a branch leaves it as one more result.
        let is_inner = |dim: &Dim| {
            b.is_from_data(dim) && !b.emitter.borrow().is_known_before(dim, self.first_layer)
        };
        let mut inner: Vec<&[Dim; 2]> = Vec::new();
        for pair in shapes.iter().flatten().filter(|pair| pair.iter().any(is_inner)) {
            inner.extend((!inner.contains(&pair)).then_some(pair));
        }
        let side = |results: &[Value], side: usize| {
            let lengths = inner.iter().map(|pair| b.computed(&Value::from_dim(&pair[side])));
            results
                .iter()
                .map(|x| Ok(x.buffer().clone()))
                .chain(lengths)
                .collect::<Result<Vec<_>>>()
        };
        let ([left, right], selects) =
            self.without_inner_regions([side(then, 0)?, side(otherwise, 1)?])?;
        let joined = left.iter().zip(&right).map(|(x, y)| self.join_buffers([x, y], selects));
        let joined = joined.collect::<Result<Vec<_>>>()?;
        let condition = self.condition.clone();
        drop(self);
        if b.is_sketch() {
            return Ok(joined);
        }

        let mut known = FxHashMap::default();
        let mut length = |(pair, size): (&[Dim; 2], &Dim)| -> Result<Dim> {
            if !known.contains_key(pair) {
                let length = match inner.iter().position(|other| *other == pair) {
                    Some(at) => b.new_length(
                        &joined[shapes.len() + at],
                        pair[0].bounds().hull(pair[1].bounds()),
                        size.clone(),
                    )?,
                    None if pair[0] == pair[1] => pair[0].clone(),
                    None => b.chosen_length(&condition, pair, size)?,
                };
                known.insert(pair.clone(), length);
            }
            Ok(known[pair].clone())
        };
        let mut trim = |(buffer, shape): (&Value, &Vec<[Dim; 2]>)| {
            let spans =
                shape.iter().zip(buffer.shape()).map(|axis| Ok(Span::new(0, length(axis)?)));
            b.sample(buffer, &spans.collect::<Result<Vec<_>>>()?, SampleMode::StrictBounds, None)
        };
        joined.iter().zip(&shapes).map(&mut trim).collect()
    }

    /// Pads both branches' results to one shape, since TensorRT-RTX fails on most conditionals
    /// whose branches output different shapes.
    fn join_buffers(&self, sides: [&Value; 2], selects: bool) -> Result<Value> {
        let (b, kind) = (self.builder, LayerKind::ConditionalOutput(self.region));
        let [then, otherwise] = sides.map(Value::shape);
        if b.is_sketch() || then.len() != otherwise.len() {
            return b.layer(kind, &sides);
        }
        let sizes: Vec<_> = then.iter().zip(otherwise).map(|(a, b)| a.max(b)).collect();
        let [then, otherwise] = [b.resized(sides[0], &sizes)?, b.resized(sides[1], &sizes)?];
        if selects {
            b.select(&self.condition, then, otherwise)
        } else {
            b.layer(kind, &[&then, &otherwise])
        }
    }
}

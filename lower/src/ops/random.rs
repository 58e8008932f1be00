//! Random numbers.

use std::f64::consts::TAU;

use trtforge_layers::{Distribution, LayerKind, Region, UnaryOperation};
use trtforge_tensor::{DType, Dim, Tensor};

use crate::{Builder, Result, Value};

/// A prime whose square fits into int64.
const MODULUS: i64 = (1 << 31) - 1;
/// How often a counter is squared. Each round doubles the degree of the polynomial.
const ROUNDS: usize = 4;
/// Uniform numbers keep 23 bits, so that the middle of each step is exact in float32.
const DROPPED_BITS: i64 = 1 << 8;

impl Builder {
    /// A float32 tensor of new random numbers. `parameters` are the ends of a uniform distribution,
    /// or the mean and the standard deviation of a normal one.
    pub fn random(
        &self,
        distribution: Distribution,
        shape: &[Dim],
        parameters: [f32; 2],
    ) -> Result<Value> {
        if shape.is_empty() {
            return self.reshape(&self.random(distribution, &[1.into()], parameters)?, &[]);
        }
        let loops: Vec<_> = self
            .open_regions
            .borrow()
            .iter()
            .filter(|open| open.is_loop)
            .map(|open| open.region)
            .collect();
        if self.parser().is_some() && !loops.is_empty() {
            return self.random_by_counters(distribution, shape, parameters, &loops);
        }
        let [mut first, second] = parameters.map(|number| Value::from(Tensor::scalar(number)));
        // A layer that does not depend on a loop is computed once, before it.
        for region in loops {
            first = self.state_of(region, &first, |state| Ok(state.clone()))?;
        }
        self.layer(LayerKind::Random(distribution), &[&Value::from_dims(shape), &first, &second])
    }

    /// A recurrence of a loop that is being built.
    fn state_of(
        &self,
        region: Region,
        first: &Value,
        next: impl Fn(&Value) -> Result<Value>,
    ) -> Result<Value> {
        let state = self.layer(LayerKind::Recurrence(region), &[first])?;
        let index = self.emitter.borrow().network.layers.len() - 1;
        let next = next(&state)?.tensor_id();
        self.emitter.borrow_mut().network.layers[index].inputs.push(next);
        Ok(state)
    }

    /// ONNX's random operators read at most a shape, so a parser draws once, before the loop. Those
    /// numbers become each element's keys for a hash of the loops' counters.
    fn random_by_counters(
        &self,
        distribution: Distribution,
        shape: &[Dim],
        [first, second]: [f32; 2],
        loops: &[Region],
    ) -> Result<Value> {
        let counter =
            |&region| self.state_of(region, &Value::from_dim(0), |count| self.add(count, 1));
        let counters = loops.iter().map(counter).collect::<Result<Vec<_>>>()?;
        let key = || {
            let [low, high] = [0f32, 1.0].map(|end| Value::from(Tensor::scalar(end)));
            let kind = LayerKind::Random(Distribution::Uniform);
            let drawn = self.layer(kind, &[&Value::from_dims(shape), &low, &high])?;
            self.cast(&self.mul(drawn, MODULUS as f64)?, DType::Int64)
        };
        let uniform = || {
            let keys = [key()?, key()?];
            let mut hash = keys[0].clone();
            for counter in &counters {
                hash = self.remainder(&self.add(hash, counter)?, MODULUS)?;
                for key in keys.iter().rev().cycle().take(ROUNDS) {
                    hash = self.remainder(&self.add(self.mul(&hash, &hash)?, key)?, MODULUS)?;
                }
            }
            let step = self.cast(&self.div(hash, DROPPED_BITS)?, DType::Float32)?;
            self.mul(self.add(step, 0.5)?, DROPPED_BITS as f64 / (MODULUS + 1) as f64)
        };
        let (numbers, spread) = match distribution {
            Distribution::Uniform => (uniform()?, second - first),
            // Box and Muller's transform.
            Distribution::Normal => {
                let radius =
                    self.sqrt(&self.mul(self.unary(UnaryOperation::Log, &uniform()?)?, -2)?)?;
                let cosine = self.unary(UnaryOperation::Cos, &self.mul(uniform()?, TAU)?)?;
                (self.mul(radius, cosine)?, second)
            }
        };
        self.add(self.mul(numbers, spread)?, first)
    }
}

//! Operations that combine the elements along axes.

use trtforge_layers::{
    LayerKind, MAX_TOP_K, MatrixOperation, ReduceOperation, Reshape, Shuffle, TopKOperation,
};
use trtforge_tensor::{DType, Dim};

use crate::{Builder, Result, Span, Value, require};

impl Builder {
    /// With no axes, nothing is reduced. Over booleans, `Max` is "any" and `Min` is "all".
    pub fn reduce(
        &self,
        operation: ReduceOperation,
        x: &Value,
        axes: &[usize],
        keep_dims: bool,
    ) -> Result<Value> {
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        axes.dedup();
        if axes.is_empty() {
            return Ok(x.clone());
        }
        if x.dtype == DType::Bool {
            return self.greater(
                self.reduce(operation, &self.cast(x, DType::Int32)?, &axes, keep_dims)?,
                0,
            );
        }
        let can_be_empty =
            axes.iter().any(|&axis| x.shape.get(axis).is_some_and(|length| !length.is_at_least(1)));
        let narrow_range = x.dtype.integer_range().filter(|_| can_be_empty && x.dtype.bits() < 64);
        let kind = LayerKind::Reduce { operation, axes, keep_dims };
        match narrow_range
            .filter(|_| matches!(operation, ReduceOperation::Max | ReduceOperation::Min))
        {
            // The maximum or minimum of an empty axis is the carrier's limit, which a narrow type
            // cannot hold.
            Some((low, high)) => self.reinterpret(
                &self.clamp(&self.layer(kind, &[&self.carried(x)?])?, low, high)?,
                x.dtype,
            ),
            None => self.layer(kind, &[x]),
        }
    }

    /// Sums over `axes`, which stay with dimension 1.
    pub fn sum(&self, x: &Value, axes: &[usize]) -> Result<Value> {
        self.reduce(ReduceOperation::Sum, x, axes, true)
    }

    /// Averages over `axes`, which stay with dimension 1.
    pub fn mean(&self, x: &Value, axes: &[usize]) -> Result<Value> {
        self.reduce(ReduceOperation::Avg, x, axes, true)
    }

    pub fn softmax(&self, x: &Value, axis: usize) -> Result<Value> {
        // TensorRT's SoftMax layer needs at least two axes.
        if x.rank() == 1 {
            return self.flatten(&self.softmax(&self.with_rank(x, 2)?, axis + 1)?);
        }
        self.layer(LayerKind::SoftMax { axis }, &[x])
    }

    /// Normalises over `axes`. The scale and the bias broadcast to `x`.
    pub fn normalize(
        &self,
        x: &Value,
        scale: &Value,
        bias: &Value,
        axes: &[usize],
        epsilon: f32,
    ) -> Result<Value> {
        let [scale, bias] = [self.with_rank(scale, x.rank())?, self.with_rank(bias, x.rank())?];
        let [scale, bias] =
            [self.expand(&scale, bias.shape())?, self.expand(&bias, scale.shape())?];
        self.layer(
            LayerKind::Normalization { axes: axes.to_vec(), epsilon: epsilon.into(), groups: 1 },
            &[x, &scale, &bias],
        )
    }

    pub fn cumulative_sum(
        &self,
        x: &Value,
        axis: usize,
        exclusive: bool,
        reverse: bool,
    ) -> Result<Value> {
        // Two cumulative layers on one input are reported to give one result, whatever their axes and
        // directions. So all are alike: forward, inclusive, and along the last axis.
        require!(axis < x.rank(), "{x} has no axis {axis}");
        if reverse {
            let sums = self.cumulative_sum(&self.reverse(x, axis)?, axis, exclusive, false)?;
            return self.reverse(&sums, axis);
        }
        let x = &if exclusive { self.shift(x, axis, 1, 0)? } else { x.clone() };
        if self.parser().is_some_and(|parser| !parser.has_cumulative()) {
            let wide =
                if x.dtype.is_float() && x.dtype.bits() < 32 { DType::Float32 } else { x.dtype };
            let add = |partial: &Value, earlier: &Value, _| self.add(partial, earlier);
            return self.cast(&self.prefix_scan(&self.cast(x, wide)?, axis, 0.0, add)?, x.dtype);
        }
        let (last, kind) =
            (x.rank() - 1, LayerKind::Cumulative { exclusive: false, reverse: false });
        let sums = self.layer(kind, &[&self.move_axis(x, axis, last)?, &Value::from_dim(last)])?;
        self.move_axis(&sums, last, axis)
    }

    /// Combines each element with all before it along an axis, in a logarithmic number of steps.
    /// `step` receives the partial results, the partial results shifted by a distance, and that
    /// distance.
    pub fn prefix_scan(
        &self,
        x: &Value,
        axis: usize,
        neutral: f64,
        step: impl Fn(&Value, &Value, i64) -> Result<Value>,
    ) -> Result<Value> {
        let distances = (0..31)
            .map(|power| 1i64 << power)
            .take_while(|&distance| distance < x.shape[axis].bounds().max);
        distances.into_iter().try_fold(x.clone(), |partial, distance| {
            step(&partial, &self.shift(&partial, axis, distance, neutral)?, distance)
        })
    }

    /// The `k` largest or smallest values along an axis, sorted, and their int64 indices.
    pub fn top_k(
        &self,
        operation: TopKOperation,
        x: &Value,
        k: &Dim,
        axis: usize,
    ) -> Result<[Value; 2]> {
        require!(axis < x.rank(), "{x} has no axis {axis}");
        let k = &if self.is_from_data(k) { k.min(&x.shape[axis]) } else { k.clone() };
        let most = Dim::from(k.bounds().max);
        if !self.builds_top_k(k) && k.bounds().max <= x.shape[axis].bounds().min {
            let [values, indices] = self.top_k(operation, x, &most, axis)?;
            let first = |all: &Value| self.slice(all, axis, Span::new(0, k));
            return Ok([first(&values)?, first(&indices)?]);
        }
        if !k.is_at_most(MAX_TOP_K) || !self.builds_top_k(k) {
            let indices = self.slice(
                &self.sorted_order(x, axis, operation == TopKOperation::Max)?,
                axis,
                Span::new(0, k),
            )?;
            return Ok([
                self.gather_elements(x, &indices, axis)?,
                self.cast(&indices, DType::Int64)?,
            ]);
        }
        if x.rank() == 1 {
            let [values, indices] = self.top_k(operation, &self.with_rank(x, 2)?, k, axis + 1)?;
            return Ok([self.flatten(&values)?, self.flatten(&indices)?]);
        }
        let fixed = k.fixed().and_then(|k| usize::try_from(k).ok());
        let computed = fixed.is_none().then(|| Value::from_dim(k));
        let inputs: Vec<_> = [x].into_iter().chain(&computed).map(Some).collect();
        let outputs = self.layer_outputs(
            LayerKind::TopK { operation, k: fixed, axis, indices: DType::Int64 },
            &inputs,
        )?;
        Ok(outputs.try_into().expect("the layer has two outputs"))
    }

    /// The input of the layer that computes `x`, if that layer only swaps the last two axes.
    fn before_matrix_transpose(&self, x: &Value) -> Option<Value> {
        let (
            LayerKind::Shuffle(Shuffle {
                first: Some(mut order),
                reshape: Reshape::Keep,
                second: None,
                ..
            }),
            mut inputs,
        ) = self.producer(x)?
        else {
            return None;
        };
        order.swap(x.rank() - 2, x.rank() - 1);
        inputs.pop().filter(|source| order.is_sorted() && source.dtype == x.dtype)
    }

    /// NumPy's `matmul`.
    pub fn matmul(&self, a: &Value, b: &Value) -> Result<Value> {
        self.matmul_transposed(a, false, b, false)
    }

    /// `matmul`, with the last two axes of either operand swapped.
    pub fn matmul_transposed(
        &self,
        a: &Value,
        transpose_a: bool,
        b: &Value,
        transpose_b: bool,
    ) -> Result<Value> {
        require!(a.rank() > 0 && b.rank() > 0, "a matmul's input cannot be a scalar");
        if a.dtype.is_integer() && a.dtype == b.dtype {
            let terms = &a.shape[a.rank() - 1 - usize::from(transpose_a && a.rank() > 1)];
            let wide = [self.cast(a, DType::Int64)?, self.cast(b, DType::Int64)?];
            let product =
                |a: &Value, b: &Value| self.matmul_transposed(a, transpose_a, b, transpose_b);
            return self.integer_product(
                wide.each_ref(),
                [a.dtype.bits(); 2],
                terms,
                a.dtype,
                product,
            );
        }
        let batch_rank = a.rank().max(b.rank()).saturating_sub(2);
        let operand = |x: &Value, transposed: bool| -> Result<_> {
            let untransposed = self.before_matrix_transpose(x);
            let (x, transposed) =
                untransposed.as_ref().map_or((x, transposed), |x| (x, !transposed));
            Ok(match (x.rank(), transposed) {
                (1, _) => (self.with_rank(x, batch_rank + 1)?, MatrixOperation::Vector),
                (_, true) => (self.with_rank(x, batch_rank + 2)?, MatrixOperation::Transpose),
                (_, false) => (self.with_rank(x, batch_rank + 2)?, MatrixOperation::None),
            })
        };
        let ((a, left), (b, right)) = (operand(a, transpose_a)?, operand(b, transpose_b)?);
        self.layer(LayerKind::MatrixMultiply(left, right), &[&a, &b])
    }
}

//! The buffers that hold padded tensors.

use std::sync::Arc;

use trtforge_layers::SampleMode;
use trtforge_tensor::{DType, Dim, Symbol};

use crate::value::Content;
use crate::{Arg, Builder, Result, Span, Value};

/// How the operands and results of one layer are held: each symbol is either exact or padded.
pub(crate) struct Buffers<'b> {
    pub b: &'b Builder,
    exact: Vec<Symbol>,
}

impl<'b> Buffers<'b> {
    /// A symbol that is exact in any operand stays exact, since that wait has been paid for.
    pub fn of<'v>(b: &'b Builder, operands: impl IntoIterator<Item = &'v Value>) -> Self {
        let axes = operands.into_iter().flat_map(|x| x.shape.iter().zip(x.buffer().shape()));
        let exact = axes.filter(|(dim, size)| b.is_from_data(dim) && b.on_host(dim) == **size);
        Self { b, exact: exact.flat_map(|(dim, _)| b.data_symbols(dim)).collect() }
    }

    pub fn make_exact(&mut self, dim: &Dim) -> Result<()> {
        self.exact.extend(self.b.data_symbols(dim));
        self.b.wait_for(dim).map(drop)
    }

    pub fn is_padded(&self, dim: &Dim) -> bool {
        self.b.data_symbols(dim).iter().any(|symbol| !self.exact.contains(symbol))
    }

    /// The dimension that a result gets for `dim`; see [`Builder::as_length`].
    pub fn length(&self, dim: &Dim) -> Result<Dim> {
        match self.b.data_symbols(dim).len() {
            2.. if !self.is_padded(dim) => Ok(self.b.on_host(dim)),
            _ => self.b.as_length(dim),
        }
    }

    /// The buffer's size along an axis of this dimension.
    pub fn size(&self, dim: &Dim) -> Dim {
        match () {
            _ if self.is_padded(dim) => self.b.capacity(dim).max(0),
            _ if self.b.is_from_data(dim) => self.b.on_host(dim),
            _ => dim.clone(),
        }
    }

    pub fn sizes(&self, shape: &[Dim]) -> Vec<Dim> {
        shape.iter().map(|dim| self.size(dim)).collect()
    }

    pub fn buffer(&self, x: &Value) -> Result<Value> {
        let mut buffer = x.buffer().clone();
        // TensorRT-RTX builds a gather by the range that was waited for more reliably than a slice.
        for (axis, dim) in x.shape.iter().enumerate().filter(|(_, dim)| !self.is_padded(dim)) {
            if buffer.shape[axis] != self.size(dim) {
                let range = dim.as_symbol().and_then(|symbol| self.b.range_of(symbol));
                let range = range.map_or_else(|| self.b.iota(self.size(dim), DType::Int64), Ok)?;
                buffer = self.b.gather(&buffer, &range, axis)?;
            }
        }
        Ok(buffer)
    }

    /// For each position of an axis of the buffer, whether it is part of the tensor. `None` if all are.
    pub fn is_inside(&self, shape: &[Dim], axis: usize) -> Result<Option<Value>> {
        let is_inside =
            || self.b.less(self.b.positions(&self.sizes(shape), axis, DType::Int64)?, &shape[axis]);
        self.is_padded(&shape[axis]).then(is_inside).transpose()
    }

    /// The buffer, with `fill` as the padding of these axes.
    pub fn masked(
        &self,
        x: &Value,
        axes: impl IntoIterator<Item = usize>,
        fill: impl Into<Arg>,
    ) -> Result<Value> {
        let (mut buffer, fill) = (self.buffer(x)?, fill.into());
        for axis in axes {
            if let Some(is_inside) = self.is_inside(&x.shape, axis)? {
                buffer = self.b.select(&is_inside, buffer, fill.clone())?;
            }
        }
        Ok(buffer)
    }

    /// Makes `buffer`, which holds `x`, broadcast against the buffer of a tensor of this shape. Only
    /// the leading axes that `shape` has are changed.
    pub fn broadcast(&self, mut buffer: Value, x: &Value, shape: &[Dim]) -> Result<Value> {
        let b = self.b;
        for (axis, (dim, wanted)) in x.shape.iter().zip(shape).enumerate() {
            // Two different dimensions are either equal or one is 1, which only the GPU can tell.
            if dim != wanted && *dim != 1 && (self.is_padded(dim) || self.is_padded(wanted)) {
                let positions = b.iota(self.size(wanted), DType::Int64)?;
                buffer = b.gather(&buffer, &b.min(positions, (dim - 1).max(0))?, axis)?;
            }
        }
        Ok(buffer)
    }

    /// The tensor of this shape that a buffer holds.
    pub fn tensor(&self, buffer: Value, shape: &[Dim]) -> Result<Value> {
        let b = self.b;
        let axes = || shape.iter().zip(buffer.shape());
        let size = |(dim, size): (&Dim, &Dim)| {
            if self.is_padded(dim) { self.size(dim) } else { size.clone() }
        };
        let mut resized = b.resized(&buffer, &axes().map(size).collect::<Vec<_>>())?;
        if !shape.iter().any(|dim| b.is_from_data(dim)) {
            return Ok(resized);
        }
        let (shape, sizes): (Vec<_>, Vec<_>) = axes()
            .map(|(dim, size)| match b.is_from_data(dim) {
                true => (dim.clone(), self.size(dim)),
                false => (size.clone(), size.clone()),
            })
            .unzip();
        resized.shape = sizes.into();
        Ok(Value {
            dtype: buffer.dtype,
            shape: shape.into(),
            content: Content::Padded(Arc::new(resized)),
        })
    }
}

impl Builder {
    /// Cuts or extends each axis at its end. New elements are 0.
    pub fn resized(&self, x: &Value, sizes: &[Dim]) -> Result<Value> {
        let spans: Vec<_> = sizes.iter().map(|size| Span::new(0, size)).collect();
        if sizes.iter().zip(x.shape()).all(|(size, length)| size.is_at_most(length)) {
            return self.sample(x, &spans, SampleMode::StrictBounds, None);
        }
        match x.volume() == 0 {
            true => self.full(sizes, x.dtype, 0),
            false => self.sample(x, &spans, SampleMode::Fill, Some(&self.typed(0, x.dtype)?)),
        }
    }

    /// `x` with no padding, for which the host may have to wait.
    pub(crate) fn exact(&self, x: &Value) -> Result<Value> {
        if !x.is_padded() {
            return Ok(x.clone());
        }
        let mut buffers = Buffers::of(self, [x]);
        x.shape.iter().try_for_each(|dim| buffers.make_exact(dim))?;
        buffers.buffer(x)
    }
}

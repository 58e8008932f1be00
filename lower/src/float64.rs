//! The uses of float64 that an engine can do exactly, although TensorRT has no such type.
//!
//! Data that is only moved is rounded to float32 early, which gives the same result as rounding it
//! late. A function of constants, and of integers in a known range such as positions, is computed
//! here in float64 for every such integer, and the engine looks it up.

use std::sync::Arc;

use trtforge_eval::{evaluate, evaluate_float64};
use trtforge_layers::{ElementWiseOperation, LayerKind, MatrixOperation};
use trtforge_tensor::{DType, Dim, Tensor};

use crate::float64_arithmetic::Narrowed;
use crate::value::Content;
use crate::{Builder, Remedy, Result, Value, decline};

/// The most elements of a table.
const MAX_TABLE: f64 = (1 << 24) as f64;

/// A float64 tensor whose element at each position is `entries[row, position]`, with broadcasting.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Table {
    /// The int64 row for each position. `None` for a constant, which has one row.
    rows: Option<Value>,
    entries: Tensor,
    /// The integers themselves, until something is computed from them.
    integers: Option<Value>,
}

pub(crate) fn refuse<T>() -> Result<T> {
    decline!(unless Remedy::NarrowFloat64,
        "TensorRT has no float64, and float32 could lose digits that the result keeps"
    )
}

fn only_moves(kind: &LayerKind) -> bool {
    use LayerKind::*;
    matches!(
        kind,
        Concatenation { .. }
            | Gather { .. }
            | Identity
            | Scatter { .. }
            | Select
            | Shuffle(_)
            | Slice(_)
    ) || kind.region().is_some()
}

/// The same bytes as another type of their width, so that the evaluator can move them.
fn with_type(tensor: &Tensor, dtype: DType) -> Tensor {
    Tensor::from_bytes(dtype, tensor.shape().to_vec(), tensor.bytes().clone())
        .expect("the width is the same")
}

impl Table {
    fn of(x: &Value) -> Option<Self> {
        match &x.content {
            Content::Table(table) => Some(Self::clone(table)),
            _ => x.constant().filter(|_| x.dtype == DType::Float64).map(|constant| Self {
                rows: None,
                entries: constant.reshaped(&[&[1], constant.shape()].concat()),
                integers: None,
            }),
        }
    }

    fn into_value(self) -> Value {
        let own = &self.entries.shape()[1..];
        let Some(rows) = &self.rows else { return self.entries.reshaped(own).into() };
        let shape = rows
            .shape
            .iter()
            .zip(own)
            .map(|(dim, &size)| if size == 1 { dim.clone() } else { size.into() });
        Value {
            dtype: DType::Float64,
            shape: shape.collect(),
            content: Content::Table(Arc::new(self)),
        }
    }
}

impl Builder {
    pub(crate) fn keeps_float64(&self, dtype: DType) -> bool {
        dtype == DType::Float64 && !self.lowering.narrow_float64
    }

    /// A float64 value rounded to float32, as a cast does.
    pub fn round_to_float32(&self, x: &Value) -> Result<Value> {
        if self.keeps_float64(x.dtype) && self.known_error(x).is_some_and(|known| !known.is_exact())
        {
            return refuse();
        }
        let Content::Table(table) = &x.content else { return Ok(x.relabelled(DType::Float32)) };
        let (Some(rows), None) = (&table.rows, &table.integers) else {
            return self.cast(
                table.integers.as_ref().expect("a constant is not held as a table"),
                DType::Float32,
            );
        };
        let (entries, own) = (table.entries.cast(DType::Float32), &table.entries.shape()[1..]);
        let width: usize = own.iter().product();
        let offsets = Tensor::new(own, (0..width as i64).collect());
        let places = self.add(self.mul(rows, width)?, Value::from(offsets))?;
        self.gather(&entries.reshaped(&[entries.len()]).into(), &places, 0)
    }

    /// The carrier of a value that a layer only moves.
    pub(crate) fn moved(&self, x: &Value) -> Result<Value> {
        if !self.keeps_float64(x.dtype) || !x.is_tensor() {
            return self.carried(x);
        }
        let rounds =
            |table: Table| table.entries.cast(DType::Float32).cast(DType::Float64) != table.entries;
        let is_input = |id| self.emitter.borrow().float64_inputs.contains(&id);
        self.has_rounded_float64.update(|has| {
            has || x.tensor_id().is_some_and(is_input) || Table::of(x).is_some_and(rounds)
        });
        self.round_to_float32(x)
    }

    /// Casts to or from float64. Only a model's own Cast may round it; see [`Builder::round_to_float32`].
    pub(crate) fn cast_float64(&self, x: &Value, to: DType) -> Result<Value> {
        if self.known_error(x).is_some_and(|known| known.is_exact_in(to)) {
            return self.cast(&x.relabelled(DType::Float32), to);
        }
        if to != DType::Float64 {
            let single = self.moved(x)?;
            // A later iteration of a loop could bring a number that was rounded.
            return if self.has_rounded_float64.get() || self.is_in_region() {
                refuse()
            } else {
                self.cast(&single, to)
            };
        }
        if x.dtype.is_integer() && x.dtype != DType::UInt64 {
            let [low, high] = self.value_range(&self.carried(x)?);
            if high - low < MAX_TABLE && low.abs().max(high.abs()) < 2f64.powi(53) {
                let numbers: Vec<_> =
                    (low as i64..=high as i64).map(|number| number as f64).collect();
                let entries =
                    Tensor::new(&[vec![numbers.len()], vec![1; x.rank()]].concat(), numbers);
                let rows = self.sub(self.cast(x, DType::Int64)?, low as i64)?;
                return Ok(
                    Table { rows: Some(rows), entries, integers: Some(x.clone()) }.into_value()
                );
            }
            self.has_rounded_float64.set(true);
        }
        self.has_rounded_float64.update(|has| has || x.dtype == DType::UInt64);
        let single = self.cast(x, DType::Float32)?;
        if let Some(id) = single.tensor_id().filter(|_| x.dtype.is_float()) {
            self.narrowed_float64.borrow_mut().entry(id).or_insert(Narrowed::widened_from(x.dtype));
        }
        Ok(single.relabelled(to))
    }

    /// The int64 tensor that equals a float64 one, if it is known to hold whole numbers.
    pub fn whole_numbers(&self, x: &Value) -> Option<Value> {
        let table = Table::of(x)?;
        let integers = x.constant().map(|known| known.cast(DType::Int64));
        let integers =
            integers.filter(|integers| Some(&integers.cast(DType::Float64)) == x.constant());
        self.cast(&integers.map(Value::from).or(table.integers)?, DType::Int64).ok()
    }

    /// A table stays one if only dimensions of 1 come or go.
    pub(crate) fn reshape_table(&self, x: &Value, table: &Table, shape: &[Dim]) -> Result<Value> {
        let mut kept = (0..x.rank()).filter(|&axis| x.shape[axis] != 1);
        let sources: Vec<_> =
            shape.iter().map(|dim| if *dim == 1 { None } else { kept.next() }).collect();
        let is_same = |(dim, source): (&Dim, &Option<usize>)| {
            source.map_or(*dim == 1, |axis| x.shape[axis] == *dim)
        };
        if kept.next().is_some() || !shape.iter().zip(&sources).all(is_same) {
            return Ok(self.reshape(&self.moved(x)?, shape)?.relabelled(x.dtype));
        }
        let reshaped = |part: &Value| {
            let dims = sources
                .iter()
                .map(|source| source.map_or(1.into(), |axis| part.shape[axis].clone()));
            self.reshape(part, &dims.collect::<Vec<_>>())
        };
        let sizes = table.entries.shape();
        let own = sources.iter().map(|source| source.map_or(1, |axis| sizes[axis + 1]));
        let entries =
            table.entries.reshaped(&[sizes[0]].into_iter().chain(own).collect::<Vec<_>>());
        let [rows, integers] =
            [&table.rows, &table.integers].map(|part| part.as_ref().map(reshaped).transpose());
        Ok(Table { rows: rows?, entries, integers: integers? }.into_value())
    }

    pub(crate) fn transpose_float64(&self, x: &Value, order: &[usize]) -> Result<Value> {
        let Some(table) = Table::of(x) else {
            return Ok(self.transpose(&self.moved(x)?, order)?.relabelled(x.dtype));
        };
        let first = Some([0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect());
        let kind = LayerKind::Shuffle(trtforge_layers::Shuffle { first, ..Default::default() });
        let entries = with_type(
            &evaluate(&kind, &[Some(&with_type(&table.entries, DType::Int64))])?[0],
            x.dtype,
        );
        let [rows, integers] = [table.rows, table.integers]
            .map(|part| part.map(|part| self.transpose(&part, order)).transpose());
        Ok(Table { rows: rows?, entries, integers: integers? }.into_value())
    }

    /// Applies a layer that has a float64 operand.
    pub(crate) fn layer_float64(
        &self,
        kind: LayerKind,
        inputs: &[Option<&Value>],
    ) -> Result<Vec<Value>> {
        let operands: Vec<&Value> = inputs.iter().flatten().copied().collect();
        if let LayerKind::MatrixMultiply(MatrixOperation::None, MatrixOperation::None) = kind
            && operands[0].shape.last().is_some_and(|terms| *terms == 1)
        {
            return Ok(vec![self.mul(operands[0], operands[1])?]);
        }
        if let Some(result) = self.on_tables(&kind, &operands)? {
            return Ok(vec![result]);
        }
        if !only_moves(&kind) {
            return self
                .in_float32_with_known_error(&kind, &operands)?
                .map_or_else(refuse, |x| Ok(vec![x]));
        }
        let is_folded = kind.region().is_none() && operands.iter().all(|x| x.constant().is_some());
        let operand = |x: &Value| match x.constant() {
            _ if x.dtype != DType::Float64 => Ok(x.clone()),
            Some(known) if is_folded => Ok(with_type(known, DType::Int64).into()),
            _ => self.moved(x),
        };
        let carried =
            inputs.iter().map(|x| x.map(operand).transpose()).collect::<Result<Vec<_>>>()?;
        let carried: Vec<_> = carried.iter().map(Option::as_ref).collect();
        if is_folded {
            let constants: Vec<_> = carried.iter().map(|x| x.and_then(Value::constant)).collect();
            let is_large = |ty: &trtforge_layers::TensorType| {
                ty.shape.iter().product::<Dim>().bounds().max as f64 > MAX_TABLE
            };
            if self.infer_types(&kind, &carried)?.1.iter().any(is_large) {
                return refuse();
            }
            return Ok(evaluate(&kind, &constants)?
                .iter()
                .map(|bits| with_type(bits, DType::Float64).into())
                .collect());
        }
        Ok(self
            .layer_outputs(kind, &carried)?
            .iter()
            .map(|x| x.relabelled(DType::Float64))
            .collect())
    }

    /// `None` unless the operands are constants and tables with the same rows, and the layer keeps rows apart.
    fn on_tables(&self, kind: &LayerKind, operands: &[&Value]) -> Result<Option<Value>> {
        let Some(tables) = operands.iter().map(|x| Table::of(x)).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let rows = tables.iter().find_map(|table| table.rows.clone());
        let size = |axis: usize| {
            tables
                .iter()
                .filter_map(|table| table.entries.shape().get(axis))
                .max()
                .map_or(1.0, |&size| size as f64)
        };
        if tables.iter().any(|table| table.rows.is_some() && table.rows != rows)
            || (0..=operands[0].rank()).map(size).product::<f64>() > MAX_TABLE
        {
            return Ok(None);
        }
        let entries = match kind {
            LayerKind::Concatenation { axis }
                if rows.as_ref().is_some_and(|rows| rows.shape.get(*axis) == Some(&1.into())) =>
            {
                let others = |table: &Table| {
                    [&table.entries.shape()[..=*axis], &table.entries.shape()[axis + 2..]].concat()
                };
                if tables.iter().any(|table| {
                    table.entries.rank() != tables[0].entries.rank()
                        || others(table) != others(&tables[0])
                }) {
                    return Ok(None);
                }
                let bits: Vec<_> =
                    tables.iter().map(|table| with_type(&table.entries, DType::Int64)).collect();
                let joined = evaluate(
                    &LayerKind::Concatenation { axis: axis + 1 },
                    &bits.iter().map(Some).collect::<Vec<_>>(),
                )?;
                Some(with_type(&joined[0], DType::Float64))
            }
            LayerKind::ElementWise(ElementWiseOperation::FloorDiv) => None,
            _ => evaluate_float64(
                kind,
                &tables.iter().map(|table| &table.entries).collect::<Vec<_>>(),
            )?,
        };
        Ok(entries.map(|entries| Table { rows, entries, integers: None }.into_value()))
    }
}

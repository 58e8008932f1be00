//! Branches whose shapes are valid only when they are taken, as a reshape into pairs under
//! `if rows % 2 == 0`.
//!
//! TensorRT computes the shapes of both branches, and fails if either is invalid. So such a branch gets
//! dimensions of its own: the model's when it is taken, and otherwise a *witness*, sizes at which it
//! would be. Its inputs are padded or cut to those.

use trtforge_layers::{Layer, Operand, TensorId, TensorType, infer};
use trtforge_tensor::{Atom, Dim, Symbol};

use crate::emit::Emitter;
use crate::value::Content;
use crate::{Branch, Result, Value};

/// Enough for a condition on a remainder to go both ways.
const SIZES_FROM_THE_LEAST: i64 = 12;
const MOST_POINTS: usize = 1 << 14;
/// Of the points at which a branch is taken, and of the others, this many are tried on its layers.
const MOST_TRIED: usize = 32;

/// A size for each symbol of a condition.
type Point = Vec<(Symbol, Dim)>;

/// Passes a value from outside into a branch.
pub type Enter<'e> = &'e dyn Fn(&Value) -> Result<Value>;

pub(super) fn substituted(dim: &Dim, point: &[(Symbol, Dim)]) -> Dim {
    let value_of = |symbol: &Symbol| point.iter().find(|(known, _)| known == symbol);
    dim.substitute(&|symbol| value_of(symbol).map(|(_, value)| value.clone()))
}

fn numbers_in(dim: &Dim) -> Vec<i64> {
    let of_atom = |atom: &Atom| match atom {
        Atom::Symbol(_) => Vec::new(),
        Atom::FloorDiv(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => [a, b].map(numbers_in).concat(),
    };
    let terms = dim.terms();
    let inner = terms.iter().flat_map(|term| &term.factors).flat_map(of_atom);
    inner.chain(terms.iter().map(|term| term.coefficient.saturating_abs())).collect()
}

/// The points at the ends of the symbols' ranges, and near the numbers in the condition.
fn points_to_try(condition: &Dim) -> Vec<Point> {
    let (numbers, mut symbols) = (numbers_in(condition), condition.symbols());
    symbols.sort();
    symbols.dedup();
    symbols.into_iter().fold(vec![Point::new()], |points, symbol| {
        let (least, most) = (symbol.bounds().min, symbol.bounds().max);
        let multiples = numbers
            .iter()
            .filter(|&&number| number > 0)
            .map(|&number| (least.max(1) - 1) / number * number + number);
        let near = numbers
            .iter()
            .copied()
            .chain(multiples)
            .flat_map(|number| [-1, 0, 1].map(|step| number.saturating_add(step)));
        let mut sizes: Vec<_> =
            (least..=most).take(SIZES_FROM_THE_LEAST as usize).chain(near).chain([most]).collect();
        sizes.retain(|&size| symbol.bounds().contains(size));
        // TensorRT takes few layers on empty tensors, so 0 comes last.
        sizes.sort_by_key(|&size| (size <= 0, size));
        sizes.dedup();
        let extended = sizes.iter().flat_map(|&size| {
            let symbol = &symbol;
            points.iter().map(move |point| [&point[..], &[(symbol.clone(), size.into())]].concat())
        });
        extended.take(MOST_POINTS).collect()
    })
}

impl Emitter {
    /// False if the layer's rules reject its operands at this point.
    fn may_be_valid(&self, layer: &Layer, point: &Point) -> bool {
        let at_point =
            |dims: &[Dim]| dims.iter().map(|dim| substituted(dim, point)).collect::<Vec<_>>();
        let operand = |(index, id): (usize, &Option<TensorId>)| {
            let Some(id) = *id else { return Some(None) };
            let elements = match layer.kind.is_shape_input(index) {
                true => Some(at_point(&self.shape_elements(id)?)),
                false => None,
            };
            let ty = TensorType {
                dtype: self.network[id].dtype,
                shape: at_point(&self.network[id].shape),
            };
            Some(Some(Operand { ty, elements }))
        };
        let operands = layer.inputs.iter().enumerate().map(operand).collect::<Option<Vec<_>>>();
        operands.is_none_or(|operands| {
            infer(&layer.kind, &operands).is_ok_and(|types| {
                !types.iter().flat_map(|ty| &ty.shape).any(|dim| dim.is_at_most(-1))
            })
        })
    }
}

impl Branch<'_> {
    /// Converts the branch that runs when the condition is `side`. That may take two calls of `convert`.
    pub fn side(
        &mut self,
        side: bool,
        convert: impl Fn(Enter) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let results = convert(&|value| self.enter(value))?;
        let Some((is_taken, witness)) = self.witness(side, &results) else { return Ok(results) };
        let mut own = Point::new();
        for (symbol, size) in witness {
            let dim = Dim::symbol(symbol.name(), symbol.bounds());
            let mut emitter = self.builder.emitter.borrow_mut();
            let id = emitter.tensor(&Value::from_dim(is_taken.select(symbol.clone(), size)))?;
            emitter.set_origins(id, std::slice::from_ref(&dim));
            self.stand_ins.extend(dim.as_symbol().map(|own| (own.clone(), symbol.clone().into())));
            own.push((symbol, dim));
        }
        convert(&|value| self.enter_with(value, &own))
    }

    /// When the branch is taken, as 1 or 0, and its witness. `None` if it needs none, or none is found.
    fn witness(&self, side: bool, results: &[Value]) -> Option<(Dim, Point)> {
        let b = self.builder;
        let holds = self.condition.known_elements()?.pop()?;
        (!b.is_sketch() && !b.is_from_data(&holds)).then_some(())?;
        let is_taken = if side { holds } else { Dim::from(1) - holds };
        let (taken, skipped): (Vec<_>, Vec<_>) = points_to_try(&is_taken)
            .into_iter()
            .partition(|point| substituted(&is_taken, point) == 1);
        let buffers: Vec<_> = results.iter().map(|result| result.buffer().clone()).collect();
        let (layers, emitter) = (self.layers_needed_by(&buffers), b.emitter.borrow());
        let is_valid = |point: &Point| {
            layers.iter().all(|&index| emitter.may_be_valid(&emitter.network.layers[index], point))
        };
        let spread = skipped.iter().step_by(skipped.len().div_ceil(MOST_TRIED).max(1));
        spread.chain(skipped.last()).find(|point| !is_valid(point))?;
        taken.into_iter().take(MOST_TRIED).find(is_valid).map(|witness| (is_taken, witness))
    }

    /// [`Branch::enter`], with the branch's own dimensions in place of these symbols.
    fn enter_with(&self, value: &Value, own: &Point) -> Result<Value> {
        let in_own =
            |dims: &[Dim]| dims.iter().map(|dim| substituted(dim, own)).collect::<Vec<_>>();
        match &value.content {
            Content::Computed(_) => {
                self.builder.resized(&self.enter(value)?, &in_own(&value.shape))
            }
            Content::Symbolic(elements) => {
                Ok(Value { content: Content::Symbolic(in_own(elements).into()), ..value.clone() })
            }
            _ => self.enter(value),
        }
    }
}

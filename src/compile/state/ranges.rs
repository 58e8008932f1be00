//! The ranges of a model with state, and the optimization profiles of a decoder's step.

use trtforge_graph::{DeclaredDim, Model};
use trtforge_layers::{Network, Port};
use trtforge_tensor::{Dim, Symbol};

use super::caches::{self, CAPACITY};
use crate::error::bad_setting;
use crate::shapes::Unbounded;
use crate::shapes::state::{PAST, TOKENS, TOTAL};
use crate::tokenizer::TextFiles;
use crate::{Compiler, Dimension, Input, Named, Profile, Profiles, Range, Result, ShapeOptions};

/// A longer prompt is read in several runs. Its activations grow with this times the context.
const CHUNK: usize = 256;
/// Chunks are shorter where a tensor would have more elements, as the weights of each token's experts do.
const LARGEST_ACTIVATION: f64 = (1 << 28) as f64;
/// ONNX Runtime GenAI leaves the width of a head to its configuration.
const HEAD_WIDTH: &str = "kv_cache_dim";
/// TensorRT-RTX stores float weights once for each profile. Up to this size, a faster step is worth that.
const MOST_REPEATED_BYTES: usize = 2_500_000_000;

impl Compiler {
    /// The ranges of all the model's inputs. Tensors in `unbounded` are for those that hold no state.
    pub(in crate::compile) fn profiles_with_state(
        &self,
        model: &Model,
        unbounded: Unbounded,
    ) -> Result<Profiles> {
        let (mut named, mut each) = (model.clone(), self.settings.shapes.clone());
        each.resize_with(each.len().max(1), ShapeOptions::default);
        let (mut defaults, capacity) = (Vec::new(), self.settings.context.unwrap_or(0));
        if self.settings.context.is_some() {
            let ([options], caches) = (&mut each[..], caches::find(model)) else {
                bad_setting!(
                    Context,
                    "a decoder's steps have optimization profiles of their own, so give one set of ranges"
                )
            };
            let tokens = match caches::name_lengths(&mut named, &caches) {
                Some(DeclaredDim::Fixed(count)) => Range::exactly(count),
                Some(declared) => {
                    let is_it =
                        |dim: &&mut Named<_>| declared == DeclaredDim::Named(dim.name.clone());
                    options.dims.iter_mut().filter(is_it).for_each(|dim| dim.name = TOKENS.into());
                    Range::new(1, 1, CHUNK.min(capacity))
                }
                None => bad_setting!(
                    Context,
                    "the model has no cache: a float input that new tokens are added to, for an output; export it with its past"
                ),
            };
            defaults.extend([
                (TOKENS, tokens),
                (PAST, Range::new(0, 0, capacity - 1)),
                (TOTAL, Range::new(1, 1, capacity)),
                (CAPACITY, Range::exactly(capacity)),
            ]);
            defaults.extend(
                TextFiles::beside(model)?
                    .head_width()
                    .map(|width| (HEAD_WIDTH, Range::exactly(width))),
            );
        }
        for id in named.graph.inputs.clone() {
            let name = named[id].name.clone();
            let dims = named[id].declared.iter_mut().flat_map(|ty| ty.shape.iter_mut().flatten());
            for (axis, dim) in dims.enumerate().filter(|(_, dim)| **dim == DeclaredDim::Unknown) {
                *dim = DeclaredDim::Named(format!("{name}:{axis}"));
            }
        }
        let given = self.given_inputs(model);
        let size = |input: &Input, axis: usize| match unbounded {
            Unbounded::From(tensors) => {
                let tensor = tensors.get(given.iter().position(|name| *name == input.name)?)?;
                tensor.shape().get(axis).copied()
            }
            _ => None,
        };
        for options in &mut each {
            let open =
                Profiles::resolve(&named, std::slice::from_ref(options), Unbounded::AllowFrom(1))?;
            let places = || {
                open.span.inputs.iter().flat_map(|input| {
                    input.dims.iter().enumerate().map(move |place| (input, place))
                })
            };
            for (input, (axis, dim)) in places() {
                let Some(name) = dim.name.clone() else { continue };
                if dim.is_limited() && [PAST, TOTAL, CAPACITY].contains(&&*name) {
                    bad_setting!(Shapes, "the context decides axis {axis} of `{}`", input.name);
                }
                let mut namesakes = places().filter(|(_, (_, other))| other.name == dim.name);
                let is_batch = self.settings.context.is_some() && axis == 0 && input.dims.len() > 1;
                let of_inputs = namesakes.find_map(|(input, (axis, _))| size(input, axis));
                let range =
                    (defaults.iter().find(|(known, _)| *known == name).map(|(_, range)| *range))
                        .or(of_inputs.or(is_batch.then_some(1)).map(Range::exactly));
                if !dim.is_limited() && options.dims.iter().all(|known| known.name != name) {
                    options.dims.extend(range.map(|value| Named { name, value }));
                }
            }
        }
        let rest = if let Unbounded::From(_) = unbounded { Unbounded::Refuse } else { unbounded };
        let profiles = Profiles::resolve(&named, &each, rest)?;
        match token_range(&profiles.span) {
            Some(tokens) if tokens.min == 0 || tokens.max > capacity => {
                bad_setting!(
                    Context,
                    "a run takes {tokens} new tokens, which must be from 1 to the context of {capacity}"
                )
            }
            _ => Ok(profiles),
        }
    }
}

pub(super) fn token_range(profile: &Profile) -> Option<Range<usize>> {
    let mut dims = profile.inputs.iter().flat_map(|input| &input.dims);
    Some(dims.find(|dim| dim.name.as_deref() == Some(TOKENS))?.range)
}

fn symbol_range(model: &Profile, tokens: Range<usize>, symbol: &Symbol) -> Option<Range<usize>> {
    let (mut dims, name) = (model.inputs.iter().flat_map(|input| &input.dims), symbol.name()?);
    let dim = dims.find(|dim| dim.name.as_deref() == Some(name))?;
    Some(if name == TOKENS { tokens } else { dim.range })
}

/// The most elements of a tensor that grows with the new tokens, in a run that takes so many.
fn largest_activation(step: &Network, model: &Profile, tokens: usize) -> f64 {
    let elements = |shape: &[Dim], tokens| -> f64 {
        let size = |symbol: &Symbol| {
            symbol_range(model, Range::exactly(tokens), symbol).map_or(1, |range| range.max as i64)
        };
        shape.iter().map(|dim| dim.evaluate(&size) as f64).product()
    };
    let shapes = step.layers.iter().flat_map(|layer| &layer.outputs).map(|&id| &step[id].shape);
    let growth = |shape: &Vec<Dim>| elements(shape, tokens) - elements(shape, 1);
    shapes.map(growth).fold(0.0, f64::max)
}

/// The ranges of a step's inputs, when it takes so many tokens. `model` has those of the model's.
fn step_profile(step: &Network, model: &Profile, tokens: Range<usize>) -> Profile {
    let range_of = |symbol: &Symbol| symbol_range(model, tokens, symbol).expect("all have names");
    let dimension = |dim: &Dim| Dimension {
        range: Range::<usize>::ENDS
            .map(|end| dim.evaluate(&|symbol| end(&range_of(symbol)) as i64) as usize),
        name: dim.as_symbol().and_then(Symbol::name).map(String::from),
    };
    let input = |port: &Port| {
        let own = model
            .inputs
            .iter()
            .find(|input| input.name == port.name && !step.state.hides(&port.name));
        Input {
            name: port.name.clone(),
            dtype: own.map_or(step[port.tensor].dtype, |input| input.dtype),
            dims: step[port.tensor].shape.iter().map(dimension).collect(),
            values: own.map(|input| input.values.clone()).unwrap_or_default(),
        }
    };
    Profile { inputs: step.inputs.iter().map(input).collect() }
}

/// One profile for single tokens, which TensorRT specializes, and one for a prompt's chunks.
pub(super) fn step_profiles(step: &Network, model: &Profile) -> Result<Profiles> {
    let mut tokens = token_range(model).expect("a decoder has them");
    while tokens.max >= 4 * tokens.opt
        && largest_activation(step, model, tokens.max) > LARGEST_ACTIVATION
    {
        tokens.max /= 2;
    }
    let floats = step.weights().filter(|tensor| tensor.dtype().bits() > 8);
    let float_bytes: usize = floats.map(|tensor| tensor.size()).sum();
    let ranges = match tokens {
        Range { min: 1, opt, max: max @ 2.., .. } if float_bytes <= MOST_REPEATED_BYTES => {
            vec![Range::exactly(1), Range::new(2, if opt > 1 { opt } else { max }, max)]
        }
        _ => vec![tokens],
    };
    Profiles::new(ranges.into_iter().map(|tokens| step_profile(step, model, tokens)).collect())
}

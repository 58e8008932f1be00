//! The dimensions of a model with state.

use std::collections::HashMap;

use trtforge_layers::State;
use trtforge_tensor::{Dim, Tensor};

use super::{Input, Profile, Profiles, Range};

/// The names that a decoder's dimensions get, whatever its exporter called them.
pub(crate) const PAST: &str = "past tokens";
pub(crate) const TOKENS: &str = "new tokens";
pub(crate) const TOTAL: &str = "all tokens";

impl Profile {
    /// The symbols of a decoder's lengths, of which the total is the sum of the others.
    pub(crate) fn length_symbols(&self) -> HashMap<String, Dim> {
        let mut symbols = HashMap::new();
        let [past, tokens] = [PAST, TOKENS].map(|name| {
            let mut dims = self.inputs.iter().flat_map(|input| &input.dims);
            Some(dims.find(|dim| dim.name.as_deref() == Some(name))?.symbol(&mut symbols))
        });
        symbols.extend(past.zip(tokens).map(|(past, tokens)| (TOTAL.into(), past + tokens)));
        symbols
    }

    /// The shape of a state's first value. A dimension has its size in these inputs, or else its least.
    pub(crate) fn first_shape(&self, inputs: &[Tensor], state: &Input) -> Vec<usize> {
        let given = || {
            let pairs = self.inputs.iter().zip(inputs);
            pairs.flat_map(|(input, tensor)| input.dims.iter().zip(tensor.shape()))
        };
        let size = |dim: &super::Dimension| {
            let namesake = given().find(|(other, _)| dim.name.is_some() && other.name == dim.name);
            namesake.map_or(dim.range.min, |(_, &size)| size)
        };
        state.dims.iter().map(size).collect()
    }
}

impl Profiles {
    /// Whether these inputs of an engine are those of a step that chooses a token.
    pub(crate) fn generates_text(&self) -> bool {
        self.span.names().contains(&State::SAMPLING)
    }

    /// The inputs that a session's caller gives, of these that its engine takes.
    pub(crate) fn without_state(&self, state: &State) -> Self {
        let given = |profile: &Profile| {
            let inputs = profile.inputs.iter().filter(|input| !state.hides(&input.name));
            Profile { inputs: inputs.cloned().collect() }
        };
        let Some(context) = &state.context else {
            return Self::new(self.each().iter().map(given).collect()).expect("they were profiles");
        };
        let mut profile = given(&self.span);
        for input in &mut profile.inputs {
            for (axis, dim) in input.dims.iter_mut().enumerate() {
                let place = (input.name.clone(), axis);
                if context.padded_axes.contains(&place) {
                    dim.range = Range::new(1, 1, context.capacity);
                    dim.name = Some(TOTAL.into());
                } else if context.token_axes.contains(&place) {
                    dim.name = Some(TOKENS.into());
                    // A long prompt is read in chunks.
                    if self.generates_text() && dim.range.min == 1 {
                        dim.range.max = context.capacity;
                    }
                }
            }
        }
        profile.into()
    }
}

//! Keeps in an engine what TensorRT has no place for: the names of the inputs' dynamic dimensions, what its
//! 16-bit layers assume, and its state. They go into the network's name, which the engine keeps.

use std::ffi::CString;

use serde::{Deserialize, Serialize};
use trtforge_layers::{Network, Port, State};
use trtforge_tensor::Dim;

#[cfg(feature = "cuda")]
use crate::EnginePort;

/// Users store engines, so another form needs another number. A [`Table`] follows, as JSON. That of format 1
/// ends after the axes.
const PREFIXES: [&str; 2] = ["trtforge 1 ", "trtforge 2 "];
/// TensorRT's limit, without the terminator.
const LONGEST_NAME: usize = 4095;

/// It is written as a list. Inputs and outputs are sorted by name.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Table(
    /// The dimensions' names.
    Vec<String>,
    /// For each axis of each input, the index of its name.
    Vec<Vec<Option<usize>>>,
    /// Each range of values as its low end, its high end and its least peak, with the inputs that have it.
    #[serde(default)]
    Vec<([f64; 3], Vec<usize>)>,
    /// The outputs that should be finite.
    #[serde(default)]
    Vec<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")] Option<StateTable>,
);

/// A [`State`], with indices for names.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct StateTable {
    /// Each as its input and its output.
    caches: Vec<[usize; 2]>,
    others: Vec<[usize; 2]>,
    capacity: Option<usize>,
    /// Each as an input and its axis.
    token_axes: Vec<[usize; 2]>,
    padded_axes: Vec<[usize; 2]>,
    starts: Vec<usize>,
}

impl StateTable {
    fn new(State { carried, context }: &State, inputs: &[&Port], outputs: &[&Port]) -> Self {
        let index =
            |ports: &[&Port], name: &String| ports.partition_point(|port| port.name < *name);
        let pairs = |is_cache: bool| {
            let of_kind = carried.iter().filter(|pair| pair.is_cache == is_cache);
            of_kind.map(|pair| [index(inputs, &pair.input), index(outputs, &pair.output)]).collect()
        };
        let axes = |axes: &[(String, usize)]| {
            axes.iter().map(|(name, axis)| [index(inputs, name), *axis]).collect()
        };
        let of_context = context.as_ref().map_or_else(Self::default, |context| Self {
            capacity: Some(context.capacity),
            token_axes: axes(&context.token_axes),
            padded_axes: axes(&context.padded_axes),
            starts: context.starts.iter().map(|name| index(inputs, name)).collect(),
            ..Self::default()
        });
        Self { caches: pairs(true), others: pairs(false), ..of_context }
    }

    /// `None` if it does not fit the engine.
    #[cfg(feature = "cuda")]
    fn state(&self, inputs: &[&mut EnginePort], outputs: &[&mut EnginePort]) -> Option<State> {
        let input = |&at: &usize| Some(inputs.get(at)?.name.clone());
        let kinds = [(&self.caches, true), (&self.others, false)].into_iter();
        let carried = kinds.flat_map(|(pairs, is_cache)| {
            pairs.iter().map(move |[at, next]| {
                let output = outputs.get(*next)?.name.clone();
                Some(trtforge_layers::Carried { input: input(at)?, output, is_cache })
            })
        });
        let axes = |axes: &[[usize; 2]]| {
            let axis = |&[at, axis]: &[usize; 2]| {
                input(&at).filter(|_| axis < inputs[at].shape.len()).zip(Some(axis))
            };
            axes.iter().map(axis).collect::<Option<_>>()
        };
        let context = trtforge_layers::Context {
            capacity: self.capacity.unwrap_or(0),
            token_axes: axes(&self.token_axes)?,
            padded_axes: axes(&self.padded_axes)?,
            starts: self.starts.iter().map(input).collect::<Option<_>>()?,
        };
        Some(State {
            carried: carried.collect::<Option<_>>()?,
            context: self.capacity.map(|_| context),
        })
    }
}

fn sorted(ports: &[Port]) -> Vec<&Port> {
    let mut ports: Vec<_> = ports.iter().collect();
    ports.sort_by_key(|port| &port.name);
    ports
}

/// `None` if there is nothing to keep, or more than fits.
pub(crate) fn encode(network: &Network) -> Option<CString> {
    let (inputs, mut names) = (sorted(&network.inputs), Vec::<String>::new());
    let mut index = |dim: &Dim| {
        let name = dim.as_symbol()?.name()?;
        names.iter().position(|known| known == name).or_else(|| {
            names.push(name.into());
            Some(names.len() - 1)
        })
    };
    let axes =
        inputs.iter().map(|port| network[port.tensor].shape.iter().map(&mut index).collect());
    let (axes, mut ranges) = (axes.collect(), Vec::<([f64; 3], Vec<usize>)>::new());
    for (at, port) in inputs.iter().enumerate() {
        let Some(range) = network.assumptions.inputs.get(&port.name) else { continue };
        let range = [range.low, range.high, range.least_peak];
        match ranges.iter_mut().find(|(known, _)| *known == range) {
            Some((_, inputs)) => inputs.push(at),
            None => ranges.push((range, vec![at])),
        }
    }
    let outputs = sorted(&network.outputs);
    let state = (!network.state.carried.is_empty())
        .then(|| StateTable::new(&network.state, &inputs, &outputs));
    let finite = outputs
        .iter()
        .enumerate()
        .filter(|(_, port)| network.assumptions.finite_outputs.contains(&port.name));
    let mut table = Table(names, axes, ranges, finite.map(|(at, _)| at).collect(), state);
    let text = |table: &Table| {
        let text = PREFIXES[1].to_owned() + &serde_json::to_string(table).ok()?;
        CString::new(text).ok().filter(|text| text.count_bytes() <= LONGEST_NAME)
    };
    // The names only make options shorter, so they give way.
    let with_names = (!table.0.is_empty()).then(|| text(&table)).flatten();
    (table.0, table.1) = Default::default();
    with_names.or_else(|| (table != Table::default()).then(|| text(&table))?)
}

#[cfg(feature = "cuda")]
fn table_of(engine_name: &str) -> Table {
    let json = PREFIXES.iter().find_map(|prefix| engine_name.strip_prefix(prefix));
    json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

/// Gives the inputs their dimensions' names. There are none, no assumptions and no state, unless
/// [`encode`] made `engine_name`.
#[cfg(feature = "cuda")]
pub(crate) fn decode(
    engine_name: &str,
    (inputs, outputs): (&mut [EnginePort], &mut [EnginePort]),
) -> (trtforge_layers::Assumptions, State) {
    let Table(names, axes, ranges, finite, state) = table_of(engine_name);
    let [mut inputs, outputs] = [inputs, outputs].map(|ports| {
        let mut ports: Vec<_> = ports.iter_mut().collect();
        ports.sort_by(|a, b| a.name.cmp(&b.name));
        ports
    });
    if inputs.iter().map(|port| port.ranges[0].opt.len()).eq(axes.iter().map(Vec::len)) {
        for (port, indices) in inputs.iter_mut().zip(axes) {
            port.dimension_names =
                indices.into_iter().map(|index| names.get(index?).cloned()).collect();
        }
    }
    let ranges = ranges.into_iter().flat_map(|([low, high, least_peak], ports)| {
        ports.into_iter().map(move |at| (at, trtforge_layers::ValueRange { low, high, least_peak }))
    });
    let assumptions = trtforge_layers::Assumptions {
        inputs: ranges
            .filter_map(|(at, range)| Some((inputs.get(at)?.name.clone(), range)))
            .collect(),
        finite_outputs: finite
            .into_iter()
            .filter_map(|at| Some(outputs.get(at)?.name.clone()))
            .collect(),
    };
    (assumptions, state.and_then(|table| table.state(&inputs, &outputs)).unwrap_or_default())
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use super::*;

    #[test]
    fn a_name_of_format_2_gives_the_state() {
        let state = r#"{"caches":[[2,1]],"others":[],"capacity":8,"token_axes":[[1,1]],"padded_axes":[[0,1]],"starts":[]}"#;
        let state = table_of(&format!("trtforge 2 [[],[],[],[],{state}]")).4.unwrap();
        assert_eq!((state.caches, state.capacity), (vec![[2, 1]], Some(8)));
        assert_eq!((state.token_axes, state.padded_axes), (vec![[1, 1]], vec![[0, 1]]));
    }

    #[test]
    fn a_name_of_format_1_still_gives_the_dimensions() {
        let table = table_of(r#"trtforge 1 [["batch"],[[0,null]]]"#);
        assert!(
            table
                == Table(
                    vec!["batch".into()],
                    vec![vec![Some(0), None]],
                    Vec::new(),
                    Vec::new(),
                    None
                )
        );
    }
}

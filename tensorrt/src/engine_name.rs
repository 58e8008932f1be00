//! Keeps in an engine what TensorRT has no place for: the names of the inputs' dynamic dimensions, and what
//! its 16-bit layers assume. They go into the network's name, which the engine keeps.

use std::ffi::CString;

use serde::{Deserialize, Serialize};
use trtforge_layers::{Network, Port};
use trtforge_tensor::Dim;

/// Users store engines, so another form needs another number. A [`Table`] follows, as JSON. That of format 1
/// ends after `axes`.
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
);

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
    let outputs = sorted(&network.outputs).into_iter().enumerate();
    let finite =
        outputs.filter(|(_, port)| network.assumptions.finite_outputs.contains(&port.name));
    let mut table = Table(names, axes, ranges, finite.map(|(at, _)| at).collect());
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

/// Gives the inputs their dimensions' names. There are none, and no assumptions, unless [`encode`] made
/// `engine_name`.
#[cfg(feature = "cuda")]
pub(crate) fn decode(
    engine_name: &str,
    (inputs, outputs): (&mut [crate::EnginePort], &mut [crate::EnginePort]),
) -> trtforge_layers::Assumptions {
    let Table(names, axes, ranges, finite) = table_of(engine_name);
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
    trtforge_layers::Assumptions {
        inputs: ranges
            .filter_map(|(at, range)| Some((inputs.get(at)?.name.clone(), range)))
            .collect(),
        finite_outputs: finite
            .into_iter()
            .filter_map(|at| Some(outputs.get(at)?.name.clone()))
            .collect(),
    }
}

#[cfg(all(test, feature = "cuda"))]
mod tests {
    use super::*;

    #[test]
    fn a_name_of_format_1_still_gives_the_dimensions() {
        let table = table_of(r#"trtforge 1 [["batch"],[[0,null]]]"#);
        assert!(
            table == Table(vec!["batch".into()], vec![vec![Some(0), None]], Vec::new(), Vec::new())
        );
    }
}

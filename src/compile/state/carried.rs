//! Outputs that are the next run's inputs.

use trtforge_graph::{DeclaredDim, DeclaredType, Model, Node, ValueId};
use trtforge_layers::{Carried, Network, State};
use trtforge_tensor::DType;

use crate::Result;
use crate::error::bad_setting;
use crate::text::some_of;

/// With an input's name after it, the name of the output that holds that input's next value.
const NEXT: &str = "trtforge.next:";

fn find(model: &Model, among: &[ValueId], name: &str, noun: &str) -> Result<ValueId> {
    let Some(&id) = among.iter().find(|&&id| model[id].name == name) else {
        let names: Vec<_> = model.names(among);
        bad_setting!(State, "the model has no {noun} `{name}`; it has {}", some_of(&names))
    };
    Ok(id)
}

/// Gives each of these outputs a name that ties it to its input. An input's default is its first value.
pub(super) fn tie(model: &mut Model, pairs: &[(String, String)]) -> Result<()> {
    let (outputs, opset) =
        (model.graph.outputs.clone(), *model.header.opsets.get("").unwrap_or(&13));
    let mut tied = Vec::new();
    for (output, input) in pairs {
        let from = find(model, &outputs, output, "output")?;
        let to = find(model, &[&model.graph.inputs[..], &model.defaults].concat(), input, "input")?;
        if tied.iter().any(|&(_, other)| other == to) {
            bad_setting!(State, "input `{input}` is given two outputs");
        }
        let name = format!("{NEXT}{input}");
        let next = model.add_value(&name, model[from].declared.clone());
        model.graph.nodes.push(Node::new(&name, "Identity", opset, &[from], &[next]));
        model.graph.outputs.push(next);
        if model.defaults.contains(&to) {
            start_at_default(model, to, opset);
        }
        tied.push((from, to));
    }
    // State stays on its device, unless the model has nothing else to give.
    let is_tied = |id: &ValueId| tied.iter().any(|(from, _)| from == id);
    if !outputs.iter().all(is_tied) {
        model.graph.outputs.retain(|id| !is_tied(id));
    }
    Ok(())
}

/// The engine itself holds the first value, so that a saved one needs nothing else.
fn start_at_default(model: &mut Model, value: ValueId, opset: u32) {
    let at =
        model.graph.constants.iter().position(|(id, _)| *id == value).expect("a default is one");
    let (name, tensor) = (model[value].name.clone(), model.graph.constants[at].1.clone());
    let [first, input] = [format!("{name}.first"), name.clone()]
        .map(|name| model.add_value(&name, Some(DeclaredType::of(&tensor))));
    model[value].name = format!("{name}.current");
    model.defaults.retain(|&id| id != value);
    model.graph.constants[at].0 = first;
    model.graph.inputs.push(input);
    let known = model.graph.inputs.iter().copied().find(|&id| model[id].name == State::IS_FIRST);
    let is_first = known.unwrap_or_else(|| {
        let ty = DeclaredType { dtype: DType::Bool, shape: Some(Vec::<DeclaredDim>::new()) };
        let is_first = model.add_value(State::IS_FIRST, Some(ty));
        model.graph.inputs.push(is_first);
        is_first
    });
    let choice = Node::new(&model[value].name, "Where", opset, &[is_first, first, input], &[value]);
    model.graph.nodes.insert(0, choice);
}

/// The names of the inputs that [`tie`] has made state.
pub(in crate::compile) fn inputs(model: &Model) -> Vec<&str> {
    model
        .names(&model.graph.outputs)
        .into_iter()
        .filter_map(|name| name.strip_prefix(NEXT))
        .collect()
}

/// Records those pairs in the model's network.
pub(super) fn declare(network: &mut Network) -> Result<()> {
    for output in &network.outputs {
        let tied = |name| network.inputs.iter().find(|input| input.name == name);
        let Some(input) = output.name.strip_prefix(NEXT).and_then(tied) else { continue };
        let (now, next) = (&network[input.tensor], &network[output.tensor]);
        let differs = now.shape.iter().zip(&next.shape).any(|(now, next)| now.differs_from(next));
        if now.dtype != next.dtype || now.shape.len() != next.shape.len() || differs {
            bad_setting!(State, "input `{}` is {now}, and its next value is {next}", input.name);
        }
        let (input, output) = (input.name.clone(), output.name.clone());
        network.state.carried.push(Carried { input, output, is_cache: false });
    }
    Ok(())
}

//! If and Scan.

use trtforge_graph::Graph;
use trtforge_layers::TripLimit;
use trtforge_lower::Error;

use crate::common::operands::as_is;
use crate::prelude::*;

fn conditional(op: &Op, b: &Builder) -> Result<Vec<Value>> {
    let (then, otherwise): (&Graph, &Graph) =
        (op.attribute("then_branch")?, op.attribute("else_branch")?);
    let condition = op.input(0)?;
    if let Some(known) = condition.as_number() {
        return op.convert_graph(if known != 0.0 { then } else { otherwise }, &[], &as_is);
    }
    let mut branch = b.branch(&condition)?;
    let mut side = |holds: bool, name: &str, graph: &Graph| {
        // A branch may be invalid for input shapes that never select it, while the model is still
        // valid. So the error declines the node instead of rejecting the model.
        match branch.side(holds, |enter| op.convert_graph(graph, &[], enter)) {
            Err(Error::Invalid(reason)) => {
                decline!(
                    "`{name}` cannot run for any of the inputs' shapes, and an engine needs both branches: {reason}"
                )
            }
            results => results,
        }
    };
    let (then, otherwise) =
        (side(true, "then_branch", then)?, side(false, "else_branch", otherwise)?);
    branch.join(&then, &otherwise)
}

/// Runs `body` on one slice of each scanned tensor per iteration. `body` returns the next states,
/// then the values to stack. Each layout maps the index of a scan input or output to its axis and
/// whether that axis is traversed in reverse.
fn scan_with(
    b: &Builder,
    states: &[Value],
    scanned: &[Value],
    [input_layout, output_layout]: [&dyn Fn(usize) -> (i64, bool); 2],
    body: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let Some(first) = scanned.first() else { invalid!("it has no scan inputs") };
    let (steps, length) =
        (b.repeat(), &first.shape()[resolve_axis(input_layout(0).0, first.rank())?]);
    steps.limit(TripLimit::Count, &Value::from_dim(length))?;
    let slice = |(index, x): (usize, &Value)| {
        steps.iterate(x, resolve_axis(input_layout(index).0, x.rank())?, input_layout(index).1)
    };
    let arguments = states
        .iter()
        .map(|state| steps.recurrence(state))
        .chain(scanned.iter().enumerate().map(slice))
        .collect::<Result<Vec<_>>>()?;
    let results = body(&arguments)?;
    require!(results.len() >= states.len(), "its body has too few outputs");
    let output =
        |(index, result): (usize, &Value)| match index.checked_sub(states.len()).map(output_layout)
        {
            None => {
                steps.update(&arguments[index], result).and_then(|()| steps.last(&arguments[index]))
            }
            Some((axis, reverse)) => {
                steps.collect(result, length, resolve_axis(axis, result.rank() + 1)?, reverse)
            }
        };
    results.iter().enumerate().map(output).collect()
}

fn scan(op: &Op, b: &Builder) -> Result<Vec<Value>> {
    let is_batched = op.opset() < 9;
    let (inputs, count) =
        (op.inputs_from(is_batched.into())?, op.attribute::<usize>("num_scan_inputs")?);
    let Some(state_count) = inputs.len().checked_sub(count) else {
        invalid!("`num_scan_inputs` is {count}, and it has {} inputs", inputs.len())
    };
    let layout = |axes: &str, directions: &str| -> Result<_> {
        let (axes, directions) = (
            op.attribute_or(axes, Vec::<i64>::new())?,
            op.attribute_or(directions, Vec::<i64>::new())?,
        );
        Ok(move |index: usize| {
            (axes.get(index).copied().unwrap_or(0), directions.get(index) == Some(&1))
        })
    };
    let input_layout =
        layout("scan_input_axes", if is_batched { "directions" } else { "scan_input_directions" })?;
    let (output_layout, body) =
        (layout("scan_output_axes", "scan_output_directions")?, op.attribute("body")?);
    let scan_one = |inputs: &[Value]| {
        let (states, scanned) = inputs.split_at(state_count);
        scan_with(b, states, scanned, [&input_layout, &output_layout], |arguments| {
            op.convert_graph(body, arguments, &as_is)
        })
    };
    // In opset 8 every tensor starts with a batch axis, whose entries are scanned one by one.
    if is_batched {
        scan_with(b, &[], &inputs, [&|_| (0, false); 2], scan_one)
    } else {
        scan_one(&inputs)
    }
}

pub fn table() -> Vec<Converter> {
    vec![row("If", 1.., conditional), row("Scan", 8.., scan)]
}

//! Conditionals and loops.

use trtforge_graph::Graph;
use trtforge_layers::TripLimit;

use crate::prelude::*;

fn as_is(value: &Value) -> Result<Value> {
    Ok(value.clone())
}

fn conditional(op: &Op, b: &Builder) -> Result<Vec<Value>> {
    let (then, otherwise): (&Graph, &Graph) =
        (op.attribute("then_branch")?, op.attribute("else_branch")?);
    let condition = op.input(0)?;
    if let Some(known) = condition.as_number() {
        return op.convert_graph(if known != 0.0 { then } else { otherwise }, &[], &as_is);
    }
    let branch = b.branch(&condition)?;
    let side = |graph: &Graph| op.convert_graph(graph, &[], &|captured| branch.enter(captured));
    let (then, otherwise) = (side(then)?, side(otherwise)?);
    require!(
        then.len() == otherwise.len(),
        "its branches have {} and {} outputs",
        then.len(),
        otherwise.len()
    );
    then.iter().zip(&otherwise).map(|(then, otherwise)| branch.join(then, otherwise)).collect()
}

fn repeat(op: &Op, b: &Builder) -> Result<Vec<Option<Value>>> {
    let running = Value::number(DType::Bool, 1.0);
    let scalar =
        |index: usize| op.optional_input(index).map(|input| b.reshape(&input, &[])).transpose();
    // Exporters write a `while` loop with the largest count.
    let count =
        scalar(0)?.filter(|count| count.as_number().is_none_or(|count| count < i32::MAX.into()));
    let (starts, first) = (scalar(1)?.unwrap_or(running.clone()), op.inputs_from(2)?);

    let body = b.repeat();
    let iteration = body.iteration()?;
    let carried = first.iter().map(|first| body.recurrence(first)).collect::<Result<Vec<_>>>()?;
    // Inside the body, the condition is true or the body would not run.
    let results = op.convert_graph(
        op.attribute("body")?,
        &[&[iteration.clone(), running], &carried[..]].concat(),
        &as_is,
    )?;
    require!(results.len() > carried.len(), "its body has too few outputs");
    let (continues, (next, scanned)) =
        (b.reshape(&results[0], &[])?, results[1..].split_at(carried.len()));

    let is_counted = starts.is_all(1.0) && continues.is_all(1.0);
    match &count {
        Some(count) if is_counted => body.limit(TripLimit::Count, &b.max(count, 0)?)?,
        None if is_counted => {
            decline!("the loop has no count below 2^31 and no condition that ends it")
        }
        _ => {
            let condition = body.recurrence(&starts)?;
            body.update(&condition, &continues)?;
            let below_count = |count| b.and(&condition, b.less(&iteration, count)?);
            body.limit(
                TripLimit::While,
                &count.as_ref().map_or(Ok(condition.clone()), below_count)?,
            )?;
        }
    }
    let mut outputs = Vec::new();
    for (recurrence, next) in carried.iter().zip(next) {
        body.update(recurrence, next)?;
        outputs.push(Some(body.last(recurrence)?));
    }
    for step in scanned {
        outputs.push(match &count {
            _ if !op.wants_output(outputs.len()) => None,
            Some(count) if is_counted => Some(body.collect(step, &b.element(count)?.max(0), 0, false)?),
            _ => decline!("the length of output {} depends on the loop's condition; loop a known number of times", outputs.len()),
        });
    }
    Ok(outputs)
}

pub fn table() -> Vec<Converter> {
    vec![row("If", 1.., conditional), row("Loop", 1.., repeat)]
}

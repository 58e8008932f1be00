//! Loop, with states that may change their shape and may be sequences.

use trtforge_graph::Graph;
use trtforge_layers::TripLimit;
use trtforge_lower::{Error, Growth, Loop};

use super::repeats::interleaved;
use super::sequence::as_stack;
use crate::common::operands::as_is;
use crate::prelude::*;

/// A loop whose states change their shapes is unrolled up to this many iterations, since every
/// shape is then static.
const SHORT: i64 = 16;
/// A loop that does not convert otherwise is unrolled up to this many.
const LONGEST_UNROLLED: i64 = 256;

/// The node's outputs, with `None` for one that nothing reads.
type Outputs = Vec<Option<Value>>;

struct LoopNode<'a> {
    op: &'a Op<'a>,
    b: &'a Builder,
    graph: &'a Graph,
    /// The trip count, as a tensor and as a dimension.
    count: Option<(Value, Dim)>,
    /// The condition before the first iteration.
    starts: Value,
    first: Vec<Value>,
}

/// What one conversion of the body gives.
struct Pass {
    continues: Value,
    next: Vec<Value>,
    scanned: Vec<Value>,
}

impl LoopNode<'_> {
    fn pass(&self, iteration: &Value, states: &[Value]) -> Result<Pass> {
        // Inside the body, the condition is true or the body would not run.
        let arguments = [&[iteration.clone(), Value::number(DType::Bool, 1.0)], states].concat();
        let mut results = self.op.convert_graph(self.graph, &arguments, &as_is)?;
        require!(results.len() > states.len(), "its body has too few outputs");
        let (scanned, next) = (results.split_off(1 + states.len()), results.split_off(1));
        Ok(Pass { continues: self.b.reshape(&results[0], &[])?, next, scanned })
    }

    fn trips(&self) -> Option<&Dim> {
        self.count.as_ref().map(|(_, trips)| trips)
    }

    /// `None` unless the trip count is a constant of at most `most`, and so is every condition.
    fn unrolled(&self, most: i64) -> Result<Option<Outputs>> {
        let trips = self.trips().and_then(Dim::fixed).filter(|trips| (1..=most).contains(trips));
        // A sketch records the body as a graph, which must then hold for every iteration.
        let Some(trips) = trips.filter(|_| self.starts.is_all(1.0) && !self.b.is_sketch()) else {
            return Ok(None);
        };
        let (mut states, mut steps) = (self.first.clone(), Vec::new());
        for iteration in 0..trips {
            let Pass { continues, next, scanned } =
                self.pass(&Value::from_dim(iteration), &states)?;
            states = next;
            steps.push(scanned);
            match continues.as_number() {
                Some(0.0) => break,
                Some(_) => {}
                None => return Ok(None),
            }
        }
        let stacked = |index: usize| {
            self.b.stack(&steps.iter().map(|step| step[index].clone()).collect::<Vec<_>>(), 0)
        };
        let scanned = (0..steps[0].len()).map(stacked).collect::<Result<Vec<_>>>()?;
        Ok(Some(states.into_iter().chain(scanned).map(Some).collect()))
    }

    /// The first states as tensors: a sequence is the stack of its items. A trial conversion finds
    /// the shape of an empty sequence's items.
    fn first_tensors(&self) -> Result<Vec<Value>> {
        let is_empty = |first: &Value| first.items().is_some_and(<[_]>::is_empty);
        let mut next = self.first.clone();
        if self.first.iter().any(is_empty) {
            let trial = self.b.repeat();
            let state = |first: &Value| {
                if first.is_sequence() { Ok(first.clone()) } else { trial.recurrence(first) }
            };
            next = self
                .pass(
                    &trial.iteration()?,
                    &self.first.iter().map(state).collect::<Result<Vec<_>>>()?,
                )?
                .next;
            if !next
                .iter()
                .flat_map(Value::items)
                .flatten()
                .all(|item| trial.is_known_outside(item.shape()))
            {
                decline!("the shape of a sequence's items is decided inside the loop");
            }
        }
        let tensor = |(first, next): (&Value, &Value)| match next.items() {
            Some([item, ..]) if is_empty(first) => {
                self.b.full(&[&[0.into()], item.shape()].concat(), item.dtype(), 0)
            }
            _ if first.is_sequence() => as_stack(self.b, first),
            _ => Ok(first.clone()),
        };
        self.first.iter().zip(&next).map(tensor).collect()
    }

    fn as_loop(&self) -> Result<Outputs> {
        let (first, mut growth) = (self.first_tensors()?, Growth::default());
        loop {
            let body = self.b.repeat();
            let iteration = body.iteration()?;
            self.trips().inspect(|trips| body.bound_iteration(&iteration, trips));
            let states = growth.begin(&body, &first)?;
            let argument = |(state, first): (&Value, &Value)| match first.is_sequence() {
                true => Value::sequence_after(state.clone(), Vec::new()),
                false => state.clone(),
            };
            let pass = self.pass(
                &iteration,
                &states.iter().zip(&self.first).map(argument).collect::<Vec<_>>(),
            )?;
            let tensor = |next: &Value| {
                if next.is_sequence() { as_stack(self.b, next) } else { Ok(next.clone()) }
            };
            let next = pass.next.iter().map(tensor).collect::<Result<Vec<_>>>()?;
            if !growth.revise(&body, [&first, &states, &next], self.trips())? {
                let (iterations, is_counted) = self.limit(&body, &iteration, &pass.continues)?;
                let last = growth.finish(
                    &body,
                    &first,
                    &next,
                    iterations.as_ref().filter(|_| is_counted),
                )?;
                return self.outputs(&body, iterations, [&first, &states, &last], &pass);
            }
            drop(body);
            if let Some(outputs) = self.unrolled(SHORT)? {
                return Ok(outputs);
            }
        }
    }

    /// Ends the loop. Returns the number of iterations if it has a bound, and whether it is the trip count.
    fn limit(
        &self,
        body: &Loop,
        iteration: &Value,
        continues: &Value,
    ) -> Result<(Option<Dim>, bool)> {
        let b = self.b;
        if self.starts.is_all(1.0) && continues.is_all(1.0) {
            let Some((count, trips)) = &self.count else {
                decline!("the loop has no trip count below 2^31 and no condition that ends it")
            };
            body.limit(TripLimit::Count, &b.max(count, 0)?)?;
            return Ok((Some(trips.clone()), true));
        }
        let condition = body.recurrence(&self.starts)?;
        body.update(&condition, continues)?;
        let Some((count, trips)) = &self.count else {
            return body.limit(TripLimit::While, &condition).map(|()| (None, false));
        };
        body.limit(TripLimit::While, &b.and(&condition, b.less(iteration, count)?)?)?;
        Ok((Some(b.data_length(&body.last(iteration)?, trips)?.min(trips)), false))
    }

    fn outputs(
        &self,
        body: &Loop,
        iterations: Option<Dim>,
        [first, states, last]: [&[Value]; 3],
        pass: &Pass,
    ) -> Result<Outputs> {
        let b = self.b;
        let collect = |step: &Value, index: usize| match iterations.as_ref().zip(self.trips()) {
            Some((iterations, trips)) => {
                b.slice(&body.collect(step, trips, 0, false)?, 0, Span::new(0, iterations))
            }
            None => decline!(
                "the first dimension of output {index} depends on the loop's condition and has no bound; give the loop a trip count"
            ),
        };
        let output = |index: usize| match pass
            .next
            .get(index)
            .map(|next| (next.is_sequence(), next.stacked_items()))
        {
            None => collect(&pass.scanned[index - last.len()], index),
            // Items that are only appended are collected, so that no iteration copies the earlier ones.
            Some((_, Some((earlier, items))))
                if *earlier == states[index] && !items.is_empty() && iterations.is_some() =>
            {
                let appended = b.merge_axes(&collect(&b.stack(items, 0)?, index)?, 0..2)?;
                Ok(Value::sequence_after(
                    b.concat(&[first[index].clone(), appended], 0)?,
                    Vec::new(),
                ))
            }
            Some((true, _)) => Ok(Value::sequence_after(last[index].clone(), Vec::new())),
            Some(_) => Ok(last[index].clone()),
        };
        let is_wanted = |index: usize| index < last.len() || self.op.wants_output(index);
        (0..last.len() + pass.scanned.len())
            .map(|index| is_wanted(index).then(|| output(index)).transpose())
            .collect()
    }
}

fn repeat(op: &Op, b: &Builder) -> Result<Outputs> {
    let scalar =
        |index: usize| op.optional_input(index).map(|input| b.reshape(&input, &[])).transpose();
    // Exporters write a `while` loop as a Loop with a huge trip count, which means no limit.
    let count =
        scalar(0)?.filter(|count| count.as_number().is_none_or(|count| count < i32::MAX.into()));
    let with_trips = |count: Value| -> Result<_> {
        let most = b.value_range(&count)[1].min(i32::MAX.into()) as i64;
        let trips = b.element(&count)?;
        let trips = if most < i32::MAX.into() { trips.min(most) } else { trips };
        Ok((count, trips.max(0)))
    };
    let node = LoopNode {
        op,
        b,
        graph: op.attribute("body")?,
        count: count.map(with_trips).transpose()?,
        starts: scalar(1)?.unwrap_or(Value::number(DType::Bool, 1.0)),
        first: op.inputs_from(2)?,
    };
    if let ([sequence], Some(trips)) = (&node.first[..], node.trips())
        && sequence.items().is_some_and(<[_]>::is_empty)
        && node.starts.is_all(1.0)
        && let Some(repeated) = interleaved(op, b, node.graph, trips)?
    {
        return Ok(vec![Some(repeated)]);
    }
    if node.first.iter().any(Value::is_sequence)
        && let Some(outputs) = node.unrolled(SHORT)?
    {
        return Ok(outputs);
    }
    match node.as_loop() {
        Err(refusal @ (Error::Declined(_) | Error::DeclinedUnless(..))) => {
            node.unrolled(LONGEST_UNROLLED).ok().flatten().ok_or(refusal)
        }
        result => result,
    }
}

pub fn table() -> Vec<Converter> {
    vec![row("Loop", 1.., repeat)]
}

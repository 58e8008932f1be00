//! RNN, GRU and LSTM, each as one loop for each direction.

use trtforge_layers::ActivationType::*;
use trtforge_layers::TripLimit;

use crate::common::quantization::Quantization;
use crate::prelude::*;

/// An activation with its alpha and beta. `None` is Affine: `alpha * x + beta`.
#[derive(Clone, Copy)]
struct Function(Option<ActivationType>, f32, f32);

/// Each activation's ONNX name, its TensorRT type, and the defaults of its alpha and beta, if any.
const FUNCTIONS: [(&str, Option<ActivationType>, &[f32]); 11] = [
    ("Relu", Some(Relu), &[]),
    ("Tanh", Some(Tanh), &[]),
    ("Sigmoid", Some(Sigmoid), &[]),
    ("Affine", None, &[1.0, 0.0]),
    ("LeakyRelu", Some(LeakyRelu), &[0.01]),
    ("ThresholdedRelu", Some(ThresholdedRelu), &[1.0]),
    ("ScaledTanh", Some(ScaledTanh), &[1.0, 1.0]),
    ("HardSigmoid", Some(HardSigmoid), &[0.2, 0.5]),
    ("Elu", Some(Elu), &[1.0]),
    ("Softsign", Some(Softsign), &[]),
    ("Softplus", Some(Softplus), &[]),
];

/// Reads the activations of all directions. An activation that has an alpha or a beta consumes the
/// next entry of `activation_alpha` or `activation_beta`.
fn functions(op: &Op, defaults: &[&str], directions: usize) -> Result<Vec<Function>> {
    let names: Vec<&str> = match op.optional_attribute::<&[String]>("activations")? {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => defaults.repeat(directions),
    };
    require!(
        names.len() >= defaults.len() * directions,
        "attribute `activations` has too few names"
    );
    let mut given = [
        op.attribute_or("activation_alpha", Vec::<f32>::new())?.into_iter(),
        op.attribute_or("activation_beta", Vec::<f32>::new())?.into_iter(),
    ];
    let function = |name: &&str| {
        let Some(&(_, function, defaults)) =
            FUNCTIONS.iter().find(|known| known.0.eq_ignore_ascii_case(name))
        else {
            decline!("attribute `activations` names `{name}`, which is not supported")
        };
        let unused = if function == Some(Softplus) { 1.0 } else { 0.0 };
        let [alpha, beta] = [0, 1].map(|index| {
            defaults.get(index).map_or(unused, |&default| given[index].next().unwrap_or(default))
        });
        Ok(Function(function, alpha, beta))
    };
    names.iter().map(function).collect()
}

/// The weights and activations of one direction.
struct Cell<'a> {
    op: &'a Op<'a>,
    b: &'a Builder,
    direction: usize,
    functions: &'a [Function],
    /// The recurrence weights `[gates * hidden, hidden]`, and their bias.
    recurrent: [Value; 2],
    is_quantized: bool,
}

impl Cell<'_> {
    fn activate(&self, function: usize, x: &Value) -> Result<Value> {
        match self.functions[function] {
            Function(Some(function), alpha, beta) => {
                self.b.activation_with(function, x, alpha, beta)
            }
            Function(None, alpha, beta) => self.b.add(self.b.mul(x, alpha)?, beta),
        }
    }

    /// Applies activation number `function` to `from_input + from_state`, clipped if `clip` is set.
    fn gate(&self, function: usize, from_input: &Value, from_state: &Value) -> Result<Value> {
        let sum = self.b.add(from_input, from_state)?;
        match self.op.optional_attribute::<f32>("clip")? {
            Some(limit) => self.activate(function, &self.b.clamp(&sum, -limit, limit)?),
            None => self.activate(function, &sum),
        }
    }

    fn project(&self, state: &Value, [weights, bias]: &[Value; 2]) -> Result<Value> {
        let (b, mut state) = (self.b, state.clone());
        if self.is_quantized {
            let fitted = Quantization::fitted_to(b, &state)?;
            state = fitted.dequantize(
                b,
                &fitted.quantize(b, &state, DType::UInt8, true)?,
                state.dtype(),
            )?;
        }
        b.add(b.matmul_transposed(&state, false, weights, true)?, bias)
    }
}

/// Computes the next states from one time step's projected input and the current states. The hidden
/// state comes first.
type Step = fn(&Cell, &Value, &[Value]) -> Result<Vec<Value>>;

fn rnn(cell: &Cell, input: &Value, states: &[Value]) -> Result<Vec<Value>> {
    Ok(vec![cell.gate(0, input, &cell.project(&states[0], &cell.recurrent)?)?])
}

fn gru(cell: &Cell, input: &Value, states: &[Value]) -> Result<Vec<Value>> {
    let (b, hidden) = (cell.b, &states[0]);
    let (inputs, weights, biases) = (
        b.chunks::<3>(input, 1)?,
        b.chunks::<3>(&cell.recurrent[0], 0)?,
        b.chunks::<3>(&cell.recurrent[1], 0)?,
    );
    let project = |state: &Value, gate: usize| {
        cell.project(state, &[weights[gate].clone(), biases[gate].clone()])
    };
    let (update, reset) = (
        cell.gate(0, &inputs[0], &project(hidden, 0)?)?,
        cell.gate(0, &inputs[1], &project(hidden, 1)?)?,
    );
    let remembered = match cell.op.attribute_or("linear_before_reset", false)? {
        true => b.mul(reset, project(hidden, 2)?)?,
        false => project(&b.mul(reset, hidden)?, 2)?,
    };
    let candidate = cell.gate(1, &inputs[2], &remembered)?;
    Ok(vec![b.add(b.mul(b.sub(1, &update)?, candidate)?, b.mul(update, hidden)?)?])
}

fn lstm(cell: &Cell, input: &Value, states: &[Value]) -> Result<Vec<Value>> {
    let b = cell.b;
    let (inputs, projected) =
        (b.chunks::<4>(input, 1)?, b.chunks::<4>(&cell.project(&states[0], &cell.recurrent)?, 1)?);
    let peepholes = cell
        .op
        .optional_input(7)
        .map(|all| b.chunks::<3>(&b.index(&all, 0, cell.direction)?, 0))
        .transpose()?;
    // The gates are in the order input, output, forget.
    let gate = |gate: usize, memory: &Value| match &peepholes {
        Some(peepholes) => {
            cell.gate(0, &inputs[gate], &b.add(&projected[gate], b.mul(memory, &peepholes[gate])?)?)
        }
        None => cell.gate(0, &inputs[gate], &projected[gate]),
    };
    let admit = gate(0, &states[1])?;
    let keep = if cell.op.attribute_or("input_forget", false)? {
        b.sub(1, &admit)?
    } else {
        gate(2, &states[1])?
    };
    let memory =
        b.add(b.mul(keep, &states[1])?, b.mul(admit, cell.gate(1, &inputs[3], &projected[3])?)?)?;
    Ok(vec![b.mul(gate(1, &memory)?, cell.activate(2, &memory)?)?, memory])
}

/// Runs one direction. Returns all hidden states `[time, batch, hidden]`, then the final value of
/// each state.
fn run(
    cell: &Cell,
    step: Step,
    inputs: &Value,
    first_states: &[Value],
    reverse: bool,
) -> Result<Vec<Value>> {
    let (b, steps, time) = (cell.b, cell.b.repeat(), &inputs.shape()[0]);
    steps.limit(TripLimit::Count, &Value::from_dim(time))?;
    let states =
        first_states.iter().map(|first| steps.recurrence(first)).collect::<Result<Vec<_>>>()?;
    let next = step(cell, &steps.iterate(inputs, 0, reverse)?, &states)?;
    // Past the end of its sequence, a batch entry keeps its states and outputs zeros.
    let lengths = cell.op.optional_input(4).map(|lengths| b.along(&lengths, 0, 2)).transpose()?;
    let is_live = lengths
        .as_ref()
        .map(|lengths| b.less(steps.iterate(&b.iota(time, lengths.dtype())?, 0, reverse)?, lengths))
        .transpose()?;
    let unless_over = |new: &Value, old: Arg| {
        is_live.as_ref().map_or(Ok(new.clone()), |is_live| b.select(is_live, new, old))
    };
    let mut outputs = vec![steps.collect(&unless_over(&next[0], 0.into())?, time, 0, reverse)?];
    for (state, next) in states.iter().zip(&next) {
        steps.update(state, &unless_over(next, state.into())?)?;
        let last = steps.last(state)?;
        outputs.push(
            lengths
                .as_ref()
                .map_or(Ok(last.clone()), |lengths| b.select(&b.greater(lengths, 0)?, &last, 0))?,
        );
    }
    Ok(outputs)
}

/// Input `index` as `[directions, gates * hidden, inputs]`. ONNX Runtime's quantized ones are transposed.
fn weights_at(op: &Op, b: &Builder, index: usize, is_quantized: bool) -> Result<Value> {
    let codes = op.input(index)?;
    if !is_quantized {
        return Ok(codes);
    }
    let [directions, ..] = codes.dims::<3>()?;
    let by_column = |at: usize| {
        let parameter = op.input(6 + 2 * index + at)?;
        b.reshape(
            &parameter,
            &[directions.clone(), 1.into(), parameter.volume().floor_div(&directions)],
        )
    };
    let quantization = Quantization {
        scale: by_column(0)?,
        zero_point: Some(by_column(1)?),
        axis: 2,
        block_size: 0,
    };
    b.transpose(&quantization.dequantize(b, &codes, DType::Float32)?, &[0, 2, 1])
}

fn recurrent(
    step: Step,
    default_functions: &'static [&str],
    state_count: usize,
    is_quantized: bool,
) -> impl Fn(&Op, &Builder) -> Result<Vec<Value>> {
    move |op, b| {
        let reversals = op.choice::<&[bool]>(
            "direction",
            &[("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])],
        )?;
        let (functions, is_batch_first) =
            (functions(op, default_functions, reversals.len())?, op.attribute_or("layout", false)?);
        let batch_second = |x: Value| if is_batch_first { b.move_axis(&x, 0, 1) } else { Ok(x) };
        let (x, weights, recurrences) = (
            batch_second(op.input(0)?)?,
            weights_at(op, b, 1, is_quantized)?,
            weights_at(op, b, 2, is_quantized)?,
        );
        let ([_, batch, _], [_, rows, hidden]) = (x.dims()?, recurrences.dims()?);
        require!(
            op.optional_attribute::<i64>("hidden_size")?
                .is_none_or(|size| !hidden.differs_from(size)),
            "`hidden_size` does not match the recurrence weights {recurrences}"
        );
        let or_zeros = |given: Option<Value>, shape: &[Dim]| {
            given.map_or_else(
                || b.full(&[&[reversals.len().into()], shape].concat(), x.dtype(), 0),
                Ok,
            )
        };
        let biases = or_zeros(op.optional_input(3), &[rows * 2])?;
        let state = |index: usize| {
            let (given, shape) = (op.optional_input(5 + index), [batch.clone(), hidden.clone()]);
            // The model may name the state's batch dimension differently from the input's.
            let first = or_zeros(given.map(batch_second).transpose()?, &shape)?;
            b.reshape_axes(&first, 1..3, &shape)
        };
        let states = (0..state_count).map(state).collect::<Result<Vec<_>>>()?;

        let mut by_output = vec![Vec::new(); 1 + state_count];
        for (direction, &reverse) in reversals.iter().enumerate() {
            let for_direction = |all: &Value| b.index(all, 0, direction);
            let [input_bias, recurrent_bias] = b.chunks(&for_direction(&biases)?, 0)?;
            let cell = Cell {
                op,
                b,
                direction,
                functions: &functions[direction * default_functions.len()..],
                recurrent: [for_direction(&recurrences)?, recurrent_bias],
                is_quantized,
            };
            // The inputs of all steps are projected at once, before the loop.
            let inputs = cell.project(&x, &[for_direction(&weights)?, input_bias])?;
            let results = run(
                &cell,
                step,
                &inputs,
                &states.iter().map(for_direction).collect::<Result<Vec<_>>>()?,
                reverse,
            )?;
            by_output
                .iter_mut()
                .zip(results)
                .for_each(|(directions, result)| directions.push(result));
        }
        let joined = |directions: &Vec<Value>| {
            let axis = directions[0].rank() - 2;
            let stacked = b.stack(directions, axis)?;
            if is_batch_first { b.move_axis(&stacked, axis + 1, 0) } else { Ok(stacked) }
        };
        by_output.iter().map(joined).collect()
    }
}

pub fn table() -> Vec<Converter> {
    vec![
        row("GRU", 7.., recurrent(gru, &["Sigmoid", "Tanh"], 1, false)),
        row("LSTM", 7.., recurrent(lstm, &["Sigmoid", "Tanh", "Tanh"], 2, false)),
        row("RNN", 7.., recurrent(rnn, &["Tanh"], 1, false)),
    ]
}

pub fn quantized() -> Vec<Converter> {
    vec![row(
        "com.microsoft::DynamicQuantizeLSTM",
        1..,
        recurrent(lstm, &["Sigmoid", "Tanh", "Tanh"], 2, true),
    )]
}

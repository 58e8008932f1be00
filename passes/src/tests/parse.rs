//! Reads the text that `check --layers` prints.
//!
//! A test may name its tensors, leave out the types that the layer rules infer, and leave out a shuffle's
//! defaults. A weight's numbers repeat until they fill it, and with none it is random.

use std::collections::HashMap;

use regex::{Captures, Regex};
use trtforge_layers::{Layer, LayerKind, Network, Port, TensorId, TensorType};
use trtforge_tensor::{Bounds, DType, Dim, Tensor};

/// The range of each named dimension.
const NAMED: Bounds = Bounds { min: 1, max: 8 };

pub fn random(dtype: DType, shape: &[usize], rng: &mut fastrand::Rng) -> Tensor {
    let largest = if dtype.is_float() { 1.0 } else { 2.0 };
    let numbers = (0..shape.iter().product()).map(|_: usize| (rng.f32() * 2.0 - 1.0) * largest);
    Tensor::from_f32(
        dtype,
        shape,
        numbers.map(|x| if dtype == DType::Bool { x.max(0.0) } else { x }).collect(),
    )
}

fn replace_all(text: &str, pattern: &str, by: impl regex::Replacer) -> String {
    Regex::new(pattern).unwrap().replace_all(text, by).into()
}

/// A kind is printed in Rust's debug notation, which is close to RON.
fn kind(text: &str, rng: &mut fastrand::Rng) -> LayerKind {
    let mut weights = Vec::new();
    let text = replace_all(text, r"(\w+)\[([\d, ]*)\](?: \[(.*?)\])?", |found: &Captures| {
        let shape: Vec<usize> =
            found[2].split_terminator(',').map(|n| n.trim().parse().unwrap()).collect();
        let dtype = found[1].parse().unwrap();
        weights.push(found.get(3).map_or_else(
            || random(dtype, &shape, rng),
            |list| {
                let numbers =
                    list.as_str().split(',').map(|number| number.trim().parse::<f64>().unwrap());
                Tensor::new(&shape, numbers.cycle().take(shape.iter().product()).collect())
                    .cast(dtype)
            },
        ));
        "()"
    });
    let text = replace_all(
        &text.replace("Some(())", "true"),
        "(kernel|bias|scale|shift): None",
        "$1: false",
    );
    let text = replace_all(&text.replace('{', "(").replace('}', ")"), r"\w+", |word: &Captures| {
        word[0].to_lowercase().parse::<DType>().map_or(word[0].into(), |dtype| dtype.to_string())
    });
    let mut kind: LayerKind =
        ron::from_str(&format!("#![enable(implicit_some)] {text}")).expect(&text);
    kind.weights_mut().into_iter().zip(weights).for_each(|(place, tensor)| *place = tensor);
    kind
}

/// Splits at the separators that no bracket encloses.
fn split_outside_brackets(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let is_separator = move |c: char| {
        depth += i32::from("([".contains(c)) - i32::from(")]".contains(c));
        c == separator && depth == 0
    };
    text.split(is_separator).map(str::trim).filter(|part| !part.is_empty())
}

#[derive(Default)]
struct Parser {
    network: Network,
    tensors: HashMap<String, TensorId>,
    symbols: HashMap<String, Dim>,
}

impl Parser {
    fn dim(&mut self, text: &str) -> Dim {
        let text = text.replace('-', "+-1*");
        let mut term = |text: &str| {
            let factors: Vec<_> =
                split_outside_brackets(text, '*').map(|text| self.factor(text)).collect();
            factors.iter().product::<Dim>()
        };
        split_outside_brackets(&text, '+').fold(0.into(), |sum: Dim, text| sum + term(text))
    }

    fn factor(&mut self, text: &str) -> Dim {
        let Some((function, operands)) =
            text.strip_suffix(')').and_then(|text| text.split_once('('))
        else {
            return match text.parse::<i64>() {
                Ok(number) => number.into(),
                Err(_) if text == "?" => Dim::symbol(None, Bounds::LENGTH),
                Err(_) => self
                    .symbols
                    .entry(text.into())
                    .or_insert_with(|| Dim::symbol(Some(text), NAMED))
                    .clone(),
            };
        };
        let operands = operands.replace("+-1*", "-");
        match (
            function,
            &split_outside_brackets(&operands, ',').map(|text| self.dim(text)).collect::<Vec<_>>()
                [..],
        ) {
            ("floordiv", [a, b]) => a.floor_div(b),
            ("min", [a, b]) => a.min(b),
            ("max", [a, b]) => a.max(b),
            _ => panic!("`{text}` is no dimension"),
        }
    }

    fn ty(&mut self, text: &str) -> TensorType {
        let (dtype, dims) = text.trim_end_matches(']').split_once('[').expect(text);
        let shape = split_outside_brackets(dims, ',').map(|dim| self.dim(dim)).collect();
        TensorType { dtype: dtype.trim().parse().unwrap(), shape }
    }

    /// `results` is a list of `%name` or `%name: type`.
    fn define(
        &mut self,
        results: &str,
        inferred: impl Fn(&Network) -> Vec<TensorType>,
    ) -> Vec<TensorId> {
        let define = |(index, result): (usize, &str)| {
            let (name, ty) = result
                .split_once(':')
                .map_or((result, None), |(name, ty)| (name, Some(self.ty(ty))));
            let id = self
                .network
                .add_tensor(ty.unwrap_or_else(|| inferred(&self.network).remove(index)));
            self.tensors.insert(name.into(), id);
            id
        };
        split_outside_brackets(results, ',').enumerate().map(define).collect()
    }
}

pub fn parse(text: &str) -> Network {
    let (mut parser, mut rng, mut next_states) =
        (Parser::default(), fastrand::Rng::with_seed(1), Vec::new());
    for line in text.lines().filter(|line| !line.is_empty()) {
        let (line, source) = line.split_once("  # ").unwrap_or((line, ""));
        let (results, definition) = line.split_once(" = ").unwrap_or(("", line));
        if let Some(name) = results.strip_prefix("output ") {
            let port =
                Port { name: name.trim_matches('"').into(), tensor: parser.tensors[definition] };
            parser.network.outputs.push(port);
        } else if let Some(name) = definition.strip_prefix("input ") {
            let tensor = parser.define(results, |_| panic!("an input needs a type"))[0];
            parser.network.inputs.push(Port { name: name.trim_matches('"').into(), tensor });
        } else {
            let (text, names) =
                definition.split_at(definition.find(" %").unwrap_or(definition.len()));
            let (kind, mut names) =
                (kind(text, &mut rng), names.split_whitespace().collect::<Vec<_>>());
            if matches!(kind, LayerKind::Recurrence(_)) {
                next_states.push((parser.network.layers.len(), names.pop().unwrap()));
            }
            let inputs = names
                .iter()
                .map(|&name| (name != "_").then(|| *parser.tensors.get(name).expect(name)));
            let source = source.split('"').nth(1).unwrap_or_default().into();
            let mut layer = Layer { kind, inputs: inputs.collect(), outputs: Vec::new(), source };
            layer.outputs = parser.define(results, |network| {
                let origins = trtforge_layers::Origins::of(network);
                network.infer_outputs(&layer, &|id| origins.constant(id)).expect(line)
            });
            parser.network.layers.push(layer);
        }
    }
    for (index, name) in next_states {
        parser.network.layers[index].inputs.push(Some(parser.tensors[name]));
    }
    parser.network
}

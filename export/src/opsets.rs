//! Restates the nodes that stay outside TensorRT for a newer opset, since a file has only one.
//! Operators that are not named here have only gained types and attributes.

use trtforge_graph::{Attribute, Graph, Model, Node, ValueId};
use trtforge_tensor::Tensor;

/// The operator, the opset from which these attributes are inputs, and the first one's position.
const MOVED_TO_INPUTS: [(&str, u32, &[&str], usize); 9] = [
    ("Clip", 11, &["min", "max"], 1),
    ("DFT", 20, &["axis"], 2),
    ("Pad", 11, &["pads", "value"], 1),
    ("ReduceSum", 13, &["axes"], 1),
    ("Slice", 10, &["starts", "ends", "axes"], 1),
    ("Split", 13, &["split"], 1),
    ("Squeeze", 13, &["axes"], 1),
    ("TopK", 10, &["k"], 1),
    ("Unsqueeze", 13, &["axes"], 1),
];

pub(super) fn raise(model: &mut Model, to: u32) -> Result<(), String> {
    let from = model.header.opsets.insert(String::new(), to).unwrap_or(to);
    let mut graph = std::mem::take(&mut model.graph);
    let mut raiser = Raiser { model, from, to, constants: Vec::new() };
    raiser.graph(&mut graph)?;
    graph.constants.extend(raiser.constants);
    model.graph = graph;
    Ok(())
}

struct Raiser<'m> {
    model: &'m mut Model,
    from: u32,
    to: u32,
    constants: Vec<(ValueId, Tensor)>,
}

fn take(node: &mut Node, name: &str) -> Option<Attribute> {
    let at = node.attributes.iter().position(|(other, _)| other == name)?;
    Some(node.attributes.remove(at).1)
}

fn set_default(node: &mut Node, name: &str, value: Attribute) {
    if node.attribute(name).is_none() {
        node.attributes.push((name.into(), value));
    }
}

impl Raiser<'_> {
    fn graph(&mut self, graph: &mut Graph) -> Result<(), String> {
        for mut node in std::mem::take(&mut graph.nodes) {
            node.subgraphs_mut().try_for_each(|inner| self.graph(inner))?;
            self.node(node, &mut graph.nodes)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        like: &Node,
        operator: &str,
        inputs: &[ValueId],
        nodes: &mut Vec<Node>,
    ) -> ValueId {
        let name = format!("{}/{operator}", like.name);
        let output = self.model.add_value(&name, None);
        nodes.push(Node::new(&name, operator, self.to, inputs, &[output]));
        output
    }

    fn node(&mut self, mut node: Node, nodes: &mut Vec<Node>) -> Result<(), String> {
        let (key, from, to) = (node.kind.key(), node.opset.min(self.from), self.to);
        let (operator, crosses) = (&*key, |opset| from < opset && opset <= to);
        let has_text = |name, text: &str| matches!(node.attribute(name), Some(Attribute::String(value)) if value == text);
        let has_no_equal = match operator {
            "BatchNormalization" => {
                (crosses(14) && node.outputs.len() > 1)
                    || matches!(node.attribute("spatial"), Some(Attribute::Int(0)))
            }
            "GroupNormalization" => crosses(21),
            "Resize" => {
                crosses(11) || has_text("coordinate_transformation_mode", "tf_half_pixel_for_nn")
            }
            "Scan" => crosses(9),
            "Upsample" => true,
            _ => false,
        };
        if has_no_equal {
            return Err(format!(
                "node `{}` stays outside TensorRT, and its {operator} of opset {from} has no equal in opset {to}; convert the model to that opset first",
                node.name
            ));
        }
        match operator {
            "BatchNormalization" => drop(take(&mut node, "spatial")),
            "DFT" if crosses(20) => set_default(&mut node, "axis", 1i64.into()),
            "Dropout" if crosses(12) => drop(take(&mut node, "ratio")),
            "GridSample" if crosses(20) => {
                if let Some(Attribute::String(mode)) = take(&mut node, "mode") {
                    set_default(&mut node, "mode", mode.trim_start_matches("bi").into());
                }
            }
            "RoiAlign" if crosses(16) => {
                set_default(&mut node, "coordinate_transformation_mode", "output_half_pixel".into())
            }
            "Scatter" => node.kind = trtforge_graph::OpKind::named("ScatterElements"),
            "Hardmax" | "LogSoftmax" | "Softmax" if crosses(13) => {
                self.on_a_matrix(node, nodes);
                return Ok(());
            }
            _ => {}
        }
        let moved = MOVED_TO_INPUTS.into_iter().find(|moved| moved.0 == operator);
        if let Some((_, opset, names, first)) =
            moved.or(operator.starts_with("Reduce").then_some(("", 18, &["axes"], 1)))
            && crosses(opset)
        {
            for (name, position) in names.iter().zip(first..) {
                self.move_to_input(&mut node, name, position, nodes);
            }
        }
        if operator == "Split" && crosses(18) && node.inputs.get(1).is_none_or(Option::is_none) {
            let count = node.outputs.len();
            set_default(&mut node, "num_outputs", count.into());
        }
        nodes.push(node);
        Ok(())
    }

    fn move_to_input(
        &mut self,
        node: &mut Node,
        name: &str,
        position: usize,
        nodes: &mut Vec<Node>,
    ) {
        let tensor = match take(node, name) {
            Some(Attribute::Ints(numbers)) => Tensor::vector(numbers),
            Some(Attribute::Int(k)) if name == "k" => Tensor::vector(vec![k]),
            Some(Attribute::Int(number)) => Tensor::scalar(number),
            Some(Attribute::Float(number)) => Tensor::scalar(number),
            _ => return,
        };
        let (mut input, is_float) = (
            self.model.add_value(&format!("{}/{name}", node.name), None),
            tensor.dtype().is_float(),
        );
        self.constants.push((input, tensor));
        if let Some(&Some(data)) = node.inputs.first().filter(|_| is_float) {
            input = self.add(node, "CastLike", &[input, data], nodes);
        }
        node.inputs.resize(node.inputs.len().max(position + 1), None);
        node.inputs[position] = Some(input);
    }

    /// Before opset 13, a softmax covered all the axes from its own on.
    fn on_a_matrix(&mut self, mut node: Node, nodes: &mut Vec<Node>) {
        let axis = take(&mut node, "axis").unwrap_or(1i64.into());
        let (Some(&Some(x)), Some(&Some(result))) = (node.inputs.first(), node.outputs.first())
        else {
            return;
        };
        let shape = self.add(&node, "Shape", &[x], nodes);
        let matrix = self.add(&node, "Flatten", &[x], nodes);
        nodes.last_mut().expect("it was just added").attributes.push(("axis".into(), axis));
        let rows = self.model.add_value(&node.name, None);
        let mut reshape = Node::new(
            &format!("{}/Reshape", node.name),
            "Reshape",
            self.to,
            &[rows, shape],
            &[result],
        );
        set_default(&mut reshape, "allowzero", true.into());
        nodes.extend([
            Node { inputs: vec![Some(matrix)], outputs: vec![Some(rows)], ..node },
            reshape,
        ]);
    }
}

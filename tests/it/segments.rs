//! Properties of the segmenter, on random graphs.

use std::collections::HashSet;
use std::time::Instant;

use trtforge::{DType, Model, Profile, ShapeOptions, Tensor, Unbounded};
use trtforge_fallback::{Error, Executor, Place, Plan, Request, bisect, segment_nodes};
use trtforge_formats::onnx::proto::{self};
use trtforge_layers::Network;
use trtforge_runtime::sample_tensor;

use crate::support::{Onnx, int_attribute, node, subgraph};

pub fn plan(model: &Model, dims: &[&str], request: &Request) -> Plan {
    let shapes = ShapeOptions {
        dims: dims.iter().map(|dim| dim.parse().unwrap()).collect(),
        ..ShapeOptions::default()
    };
    Plan::new(model, Profile::resolve(model, &shapes, Unbounded::Refuse).unwrap(), request).unwrap()
}

pub fn keeping_out(names: Vec<String>) -> Request<'static> {
    let keep_out =
        trtforge_graph::Selector { names: names.into_iter().collect(), kinds: Vec::new() };
    Request { keep_out, min_segment_size: Some(1), ..Request::new(trtforge::converters().unwrap()) }
}

/// Every value is `[n, 4]`. Some nodes capture values, compute on shapes, or pass a sequence.
fn random_model(rng: &mut fastrand::Rng) -> Onnx {
    let mut model = Onnx::new("n 4", &["total = ReduceSum x", "is_positive = Greater total zero"])
        .attribute(0, int_attribute("keepdims", 0))
        .constant("zero", Tensor::scalar(0f32))
        .constant("first", Tensor::scalar(0i64));
    let mut values = vec!["x".to_owned()];
    for number in 0..rng.usize(3..30) {
        let [a, b] = [0; 2].map(|_| &values[values.len() - 1 - rng.usize(..values.len().min(5))]);
        let (v, nodes) = (format!("v{number}"), &mut model.graph.node);
        match rng.usize(..8) {
            0 => nodes.extend([
                node(&format!("{v}s = Shape {a}")),
                node(&format!("{v} = Reshape {b} {v}s")),
            ]),
            1 => nodes.extend([
                node(&format!("{v}s = SequenceConstruct {a} {b}")),
                node(&format!("{v} = SequenceAt {v}s first")),
            ]),
            2 => nodes.push(proto::Node {
                attribute: vec![
                    subgraph("then_branch", "", vec![node(&format!("inner = Neg {a}"))], "inner"),
                    subgraph("else_branch", "", vec![node(&format!("inner = Abs {b}"))], "inner"),
                ],
                ..node(&format!("{v} = If is_positive"))
            }),
            3 | 4 => nodes.push(node(&format!("{v} = Relu {a}"))),
            _ => nodes
                .push(node(&format!("{v} = {} {a} {b}", ["Add", "Sub", "Max"][rng.usize(..3)]))),
        }
        values.push(v);
    }
    model.graph.node.push(node(&format!("y = Sum {}", values[values.len() - 3..].join(" "))));
    model
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn segments_are_acyclic_and_fewest_and_keep_every_result() {
    let mut most_segments = 0;
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let onnx = random_model(&mut rng);
        let model = onnx.try_read().unwrap();
        let kept: Vec<_> = model
            .graph
            .nodes
            .iter()
            .filter(|_| rng.f32() < 0.25)
            .map(|node| node.name.clone())
            .collect();
        let split = plan(&model, &["n=1:2:6"], &keeping_out(kept.clone()));

        let outer = &split.outer.graph;
        let mut ready: HashSet<_> =
            outer.inputs.iter().chain(outer.constants.iter().map(|(id, _)| id)).copied().collect();
        for node in &outer.nodes {
            assert!(
                node.reads().all(|id| ready.contains(&id)),
                "seed {seed}: {} comes too early",
                node.name
            );
            assert!(
                node.writes().all(|id| ready.insert(id)),
                "seed {seed}: {} repeats a value",
                node.name
            );
        }
        assert!(
            split
                .nodes
                .iter()
                .all(|node| !kept.contains(&node.name) || !matches!(node.place, Place::Segment(_)))
        );

        // A path that enters TensorRT this often needs as many segments.
        let mut entries: Vec<(usize, usize)> = Vec::new();
        for node in &split.nodes {
            let (count, continued) = node
                .producers
                .iter()
                .fold((0, 1), |(a, b), &own| (entries[own].0.max(a), entries[own].1.max(b)));
            entries.push(match node.place {
                Place::Segment(_) => (continued, continued),
                Place::Runtime(_) => (count, count + 1),
                Place::Resolved => (count, continued),
            });
        }
        assert_eq!(
            Some(split.segments.len()),
            entries.iter().map(|entry| entry.0).max(),
            "seed {seed}"
        );
        most_segments = most_segments.max(segment_nodes(&split.outer).count());

        let (whole, mut executor) = (onnx.compile(&["n=1:2:6"]), Executor::new(&split.outer));
        for rows in [1, 6] {
            let inputs = [sample_tensor(DType::Float32, &[rows, 4], seed)];
            let outputs = executor.run::<Error>(&inputs, |number, inputs| {
                Ok(split.segments[number].compiled.run_on_cpu(inputs)?)
            });
            assert_eq!(
                outputs.unwrap()[0].to_f32(),
                whole.run_on_cpu(&inputs).unwrap()[0].to_f32(),
                "seed {seed}"
            );
        }
    }
    assert!(most_segments > 3);
}

fn chain(length: usize) -> Onnx {
    let mut lines: Vec<_> = (0..length).map(|n| format!("v{} = Tanh v{n}", n + 1)).collect();
    lines.extend(["v0 = Neg x".into(), format!("y = Neg v{length}")]);
    Onnx::new("4", &lines.iter().map(String::as_str).collect::<Vec<_>>())
}

#[test]
fn splitting_takes_about_linear_time() {
    let seconds = |length: usize| {
        let model = chain(length).try_read().unwrap();
        let request = keeping_out((1..length).step_by(10).map(|n| format!("v{n}")).collect());
        let once = |_| {
            let start = Instant::now();
            assert_eq!(plan(&model, &[], &request).segments.len(), length / 10 + 1);
            start.elapsed()
        };
        (0..3).map(once).min().unwrap().as_secs_f64()
    };
    let (short, long) = (seconds(2_000), seconds(40_000));
    // Quadratic would be 400 times.
    assert!(long < 100.0 * short, "{short} s, then {long} s");
}

#[test]
fn bisection_finds_the_node_that_fails() {
    let network = chain(40).compile(&[]).network;
    let failing_at = |culprit: &str| {
        let builds =
            |part: &Network| Ok::<_, ()>(part.layers.iter().all(|layer| &*layer.source != culprit));
        bisect(&network, builds).unwrap()
    };
    for culprit in ["v0", "v1", "v23", "y"] {
        assert_eq!(failing_at(culprit).as_deref(), Some(culprit));
    }
    assert_eq!(
        bisect(&network, |_| Ok::<_, ()>(false)),
        Ok(None),
        "a broken builder is no node's fault"
    );
}

#[test]
fn a_model_that_converts_stays_whole_though_its_output_has_no_known_bound() {
    let nodes = ["s = Shape x", "f = Cast s", "r = Sqrt f", "n = Cast r", "y = ConstantOfShape n"];
    let model = Onnx::new("n", &nodes)
        .attribute(1, int_attribute("to", 1))
        .attribute(3, int_attribute("to", 7));
    let plan = plan(&model.try_read().unwrap(), &["n=1:4:9"], &keeping_out(Vec::new()));
    assert!(plan.departures().is_empty() && plan.segments.len() == 1);
}

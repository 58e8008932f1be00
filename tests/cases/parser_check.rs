//! Checks the evaluator against networks that no converter of ours made.
//!
//! A converter and the evaluator could share one misreading of a layer. NVIDIA's parser cannot
//! share it, so the evaluator must get ONNX's expected outputs from the parser's networks too.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use trtforge::formats::onnx::proto::{self, Message};
use trtforge::formats::onnx::tensor_to_proto;
use trtforge::layers::Network;

use crate::case::Case;
use crate::{ONNX_TOLERANCE, RANDOM_TOLERANCE, case_names, features, session};

/// A test's name, or its start and `*`; then why the parser's network gives another result.
const DISAGREEMENTS: &str = include_str!("parser_disagreements.txt");
/// What our converters emit, and no agreeing network of the parser's has.
const UNREACHED: &str = include_str!("unreached_features.txt");

/// The parser's network for the test as an exporter would write it, if the parser takes it.
fn parse(folder: &Path, case: &Case, exported: &Case) -> Result<Option<Result<Network>>> {
    let (inputs, kept) = (&case.model.graph.inputs, exported.model.graph.inputs.len());
    let initializer = inputs.iter().zip(&case.data_sets[0].inputs).skip(kept);
    let initializer = initializer.map(|(&id, tensor)| tensor_to_proto(&case.model[id].name, tensor));
    // Protocol buffers that are written one after the other merge.
    let graph = Some(proto::Graph { initializer: initializer.collect(), ..Default::default() });
    let constants = proto::Model { graph, ..Default::default() }.encode_to_vec();
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, [fs::read(folder.join("model.onnx"))?, constants].concat())?;
    let parsed = session()?.parse_with_nvidia(file.path());
    Ok(parsed.ok().map(|definition| Ok(definition.read_back()?)))
}

fn evaluate(exported: &Case, network: &Network) -> Result<()> {
    exported.check(|inputs| {
        let inputs = inputs.iter().zip(&network.inputs);
        let inputs: Vec<_> = inputs.map(|(x, port)| x.cast(network[port.tensor].dtype)).collect();
        let outputs = trtforge::eval::run(network, &inputs)?;
        // The parser gives float64 and uint8 results in other types.
        let expected = &exported.data_sets[0].outputs;
        Ok(outputs.iter().zip(expected).map(|(y, like)| y.cast(like.dtype())).collect())
    })
}

fn emitted_features(case: &Case) -> Result<BTreeSet<String>> {
    Ok(case.compile(case.profile()?)?.map(|own| features::of(&own.network)).unwrap_or_default())
}

fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
}

pub fn evaluator_agrees_with_the_parser(root: &Path) -> Result<()> {
    let explained: Vec<_> = DISAGREEMENTS.lines().filter_map(|line| Some(line.split_once(' ')?.0)).collect();
    let (mut reached, mut emitted) = (BTreeSet::new(), BTreeSet::new());
    let (mut agreeing, mut disagreeing) = (0, Vec::new());
    for name in case_names(root, "onnx") {
        let folder = root.join("onnx").join(&name);
        let case = Case::read(&folder, ONNX_TOLERANCE)?;
        let exported = case.as_exported();
        emitted.extend(emitted_features(&exported)?);
        let Some(network) = parse(&folder, &case, &exported)? else { continue };
        match network.and_then(|network| evaluate(&exported, &network).map(|()| network)) {
            Ok(network) => {
                reached.extend(features::of(&network));
                agreeing += 1;
            }
            Err(error) => disagreeing.push((name, error)),
        }
    }
    for name in case_names(root, "random") {
        emitted.extend(emitted_features(&Case::read(&root.join("random").join(name), RANDOM_TOLERANCE)?)?);
    }
    println!("{agreeing} of the parser's networks agree, and {} do not", disagreeing.len());

    let unexplained = disagreeing.iter().filter(|(name, _)| !explained.iter().any(|own| matches(own, name)));
    let mut faults: Vec<_> = unexplained.map(|(name, error)| format!("{name}: {error:#}")).collect();
    let stale = explained.iter().filter(|own| !disagreeing.iter().any(|(name, _)| matches(own, name)));
    faults.extend(stale.map(|pattern| format!("{pattern} agrees now")));
    let unlisted = emitted.difference(&reached).filter(|own| !UNREACHED.lines().any(|line| line == *own));
    faults.extend(unlisted.map(|feature| format!("not in unreached_features.txt: {feature}")));
    faults.extend(UNREACHED.lines().filter(|line| reached.contains(*line)).map(|line| format!("reached now: {line}")));
    if !faults.is_empty() {
        bail!("{}", faults.join("\n"));
    }
    ensure!(agreeing > 0, "the parser took no test");
    Ok(())
}

//! Exported models have two witnesses that are not ours. ONNX Runtime must get the expected outputs
//! from the file, and the evaluator must get them from the network that NVIDIA's parser makes of it.

use std::path::Path;

use anyhow::{Context, Result};
use libtest_mimic::Trial;
use trtforge::onnx_runtime::{OrtModel, Purpose};
use trtforge::{
    Compiler, DType, Error, Exported, ParserVersion, Release, Segment, Settings, Tensor,
};
use trtforge_layers::{LayerKind, Network};

use crate::case::Case;
use crate::for_each_case;

/// The one parser that the tests have.
const INSTALLED: &str = "rtx-1.7";

/// `None` for a model that does not convert for `build` either.
pub fn exported(case: &Case, parser: ParserVersion) -> Result<Option<Exported>> {
    let mut settings = Settings::default();
    settings.target.release = Release::Parser(parser);
    match case.compile_with(settings, case.profile()?) {
        Err(Error::Refused(_)) if case.compile(case.profile()?)?.is_err() => Ok(None),
        compiled => Ok(Some(compiled?.export(parser)?)),
    }
}

fn saved(exported: &Exported) -> Result<tempfile::NamedTempFile> {
    let file = tempfile::NamedTempFile::new()?;
    exported.save(file.path())?;
    Ok(file)
}

fn has_bfloat16(network: &Network) -> bool {
    network.tensors.iter().any(|ty| ty.dtype == DType::BFloat16)
}

/// Its optimizer is on, as users have it.
fn right_on_onnx_runtime(case: &Case, segment: &Segment, path: &Path) -> Result<()> {
    let mut session = match OrtModel::open(path, Purpose::Speed) {
        Err(error)
            if has_bfloat16(&segment.network)
                && error.to_string().contains("Could not find an implementation") =>
        {
            return Ok(());
        }
        session => session?,
    };
    let run = |inputs: &[Tensor]| {
        let outputs: Vec<_> =
            session.run(&segment.engine_inputs(inputs)?)?.into_iter().flatten().collect();
        Ok(segment.model_outputs(&outputs))
    };
    case.check(run).context("on ONNX Runtime")
}

/// The parser's network of the file, once the evaluator has got the expected outputs from it.
/// `None` if the evaluator cannot run it.
#[cfg(feature = "tensorrt")]
pub fn read_back(case: &Case, exported: &Exported, builds: bool) -> Result<Option<Network>> {
    let (file, segment) = (saved(exported)?, &exported.compiled().segments()[0]);
    let parsed = crate::builder()?.parse_with_nvidia(file.path())?;
    let network = parsed.read_back()?;
    let run = |inputs: &[Tensor]| {
        Ok(segment.model_outputs(&trtforge_eval::run(&network, &segment.engine_inputs(inputs)?)?))
    };
    let has_run = match case.check(run) {
        // An int8 scalar is reshaped to be dequantized. Our rules take int8 in fewer layers than TensorRT does.
        Err(error) if error.to_string().contains("Shuffle layer does not support int8") => false,
        checked => checked.context("in the parser's network").map(|()| true)?,
    };
    if builds {
        parsed.build(&segment.build_options(&Settings::default()), &(), &mut std::io::sink())?;
    }
    Ok(has_run.then_some(network))
}

#[cfg_attr(not(feature = "tensorrt"), expect(unused_variables))]
fn check(case: &Case, exported: &Exported, builds: bool) -> Result<()> {
    right_on_onnx_runtime(case, &exported.compiled().segments()[0], saved(exported)?.path())?;
    #[cfg(feature = "tensorrt")]
    read_back(case, exported, builds)?;
    Ok(())
}

pub fn trials(root: &Path) -> Vec<Trial> {
    let sets = ["onnx", "random", "graphs", "data_graphs", "exact", "workarounds", "tensorflow"];
    let of_set = |set| {
        for_each_case(root, set, "export::", move |name, case| {
            test(set, name, if set == "onnx" { case.as_exported() } else { case })
        })
    };
    sets.into_iter().flat_map(of_set).collect()
}

fn test(set: &str, name: &str, case: Case) -> Result<()> {
    // Building takes most of the time, so only some cases of each random kind are built.
    let builds = set != "random" || ["_0", "_1", "_2"].iter().any(|number| name.ends_with(number));
    let Some(oldest) = exported(&case, ParserVersion::default())? else { return Ok(()) };
    check(&case, &oldest, builds)?;
    let newest = exported(&case, INSTALLED.parse().map_err(anyhow::Error::msg)?)?
        .context("it is refused")?;
    let is_newer = |kind: &LayerKind| {
        matches!(
            kind,
            LayerKind::Attention { .. }
                | LayerKind::Cumulative { .. }
                | LayerKind::GridSample { .. }
                | LayerKind::RotaryEmbedding { .. }
        )
    };
    if newest.compiled().segments()[0].network.layers.iter().any(|layer| is_newer(&layer.kind)) {
        check(&case, &newest, builds).context(INSTALLED)?;
    }
    // Some operators convert only for bounded shapes, and some inputs have no declared rank.
    match Compiler::default().export(&case.model, ParserVersion::default()) {
        Err(Error::Refused(_) | Error::Unbounded(_)) => Ok(()),
        open => {
            let open = open?;
            right_on_onnx_runtime(&case, &open.compiled().segments()[0], saved(&open)?.path())
                .context("with no bounds")
        }
    }
}

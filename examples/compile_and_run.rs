//! Compiles a model, runs it on the CPU, and writes its engine if a third path is given.
//!
//! `cargo run --example compile_and_run -- model.onnx inputs/ model.engine`

use std::path::PathBuf;

use trtforge::{Options, Profile, ShapeOptions, Unbounded};

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let paths: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [model, inputs, ..] = &paths[..] else { return Err("give a model and its inputs".into()) };
    let model = trtforge::read_model(model)?;
    let inputs = trtforge::read_inputs(inputs, &model.names(&model.graph.inputs))?;
    let profile = Profile::resolve(&model, &ShapeOptions::default(), Unbounded::From(&inputs))?;
    let compiled = trtforge::compile(&model, profile, Options::default(), trtforge::converters()?)?;
    for (output, tensor) in compiled.outputs.iter().zip(compiled.run_on_cpu(&inputs)?) {
        println!("{}: {tensor:?}", output.name);
    }

    #[cfg(feature = "tensorrt")]
    if let Some(engine) = paths.get(2) {
        let session =
            trtforge::tensorrt::Session::new(std::sync::Arc::new(trtforge::logger::Tracing))?;
        let mut plan = Vec::new();
        session.define(&compiled.network)?.build(
            &trtforge::build_options(&compiled),
            &(),
            &mut plan,
        )?;
        std::fs::write(engine, plan)?;
    }
    Ok(())
}

//! The whole `trtforge` command line, with one more logger.
//!
//! `cargo run --example custom_logger -- build model.onnx -o model.engine --logger timed --log-level info`

use std::process::ExitCode;
use std::time::Instant;

use trtforge::logger::{Loggers, Severity};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let start = Instant::now();
    Loggers::global().register("timed", move |severity: Severity, message: &str| {
        eprintln!("{:8.3} s {severity}: {message}", start.elapsed().as_secs_f64());
    })?;
    Ok(trtforge::cli::main())
}

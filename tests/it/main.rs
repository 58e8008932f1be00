//! Tests of the library and of the command line. One binary, so that it links once.

mod assumptions;
mod bad_input;
#[cfg(feature = "tensorrt")]
mod batch_axis;
mod bench;
#[cfg(feature = "tensorrt")]
mod build;
#[cfg(feature = "tensorrt")]
mod builder_failures;
#[cfg(feature = "tensorrt")]
mod cache;
mod commands;
mod data_shapes;
mod examples;
#[cfg(feature = "tensorrt")]
mod exec;
mod export;
mod fallback;
mod files;
mod folding;
mod fusion;
mod generate;
mod half_precision;
mod imports;
mod indices;
#[cfg(feature = "tensorrt")]
mod inspect;
mod library;
mod limits;
mod measured_precision;
mod numpy;
mod patterns;
mod profiles;
mod quantize;
mod quantized;
mod reader;
mod refit;
mod registry;
mod reports;
mod segments;
mod stages;
#[cfg(gpu)]
mod stand_in;
mod state;
mod support;
mod tensorflow;
#[cfg(feature = "tensorrt")]
mod tensorrt;
mod triton;
mod types;
mod verify;

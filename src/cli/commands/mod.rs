//! One module for each command: its options, its calls to the driver, and what it prints.

pub mod bench;
pub mod build;
pub mod check;
pub mod doctor;
pub mod exec;
pub mod export;
pub mod generate;
pub mod inspect;
pub mod ops;
pub mod refit;
pub mod run;
pub mod triton;
pub mod verify;

//! `trtforge doctor`.

use anyhow::Result;

use crate::cli::terminal::say;
use crate::cli::{Environment, Status};

pub fn run(environment: &Environment) -> Result<Status> {
    crate::diagnose(&*environment.console).iter().try_for_each(say).map(|()| Status::Done)
}

//! Building, in a trtforge that is compiled without TensorRT.

use std::path::Path;

use crate::reports::BuildReport;
use crate::{Artifact, Compiled, Error, Result};

pub(crate) fn installed_release() -> Result<crate::Release> {
    Err(Error::no_tensorrt())
}

impl Compiled {
    /// Fails, since this needs the feature `tensorrt`.
    pub fn build(&self) -> Result<Artifact> {
        Err(Error::no_tensorrt())
    }

    /// Fails, since this needs the feature `tensorrt`.
    pub fn build_to(&self, _: &Path) -> Result<BuildReport> {
        Err(Error::no_tensorrt())
    }
}

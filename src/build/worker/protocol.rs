//! What the driver and the builder's process tell each other. Both are the same program, so this is
//! no stored format.

use std::io::{self, Read, Write};
use std::os::fd::RawFd;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use trtforge_layers::Outline;
use trtforge_tensorrt::{BuildOptions, Error};

/// Set in the builder's process, whose standard input is the socket to the driver.
pub const WORKER_VARIABLE: &str = "TRTFORGE_BUILDER_PROCESS";

/// One network to build.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub outline: Outline,
    pub weights: Vec<WeightPlace>,
    pub options: BuildOptions,
    /// The inherited file that gets the plan. With none, the plan is discarded.
    pub plan: Option<RawFd>,
}

/// An inherited file, and the offset of one weight in it. A placeholder has none.
pub type WeightPlace = Option<(RawFd, usize)>;

/// From the builder's process.
#[derive(Serialize, Deserialize)]
pub enum Event {
    /// TensorRT is loaded, and the process waits for its [`Order`].
    Ready,
    /// TensorRT holds every layer.
    Defined,
    /// A severity's number, and the message.
    Log(i32, String),
    PhaseStarted(String, u64),
    PhaseAdvanced(String, u64),
    PhaseFinished(String),
    /// The timing cache after the build.
    Timings(Vec<u8>),
    /// With the size of the plan.
    Built(u64),
    Failed(Failure),
}

/// Why there is no plan.
#[derive(Debug, Serialize, Deserialize)]
pub enum Failure {
    /// TensorRT rejects the network, or dies. `node` is set if it names one while taking the layers.
    Rejected {
        node: Option<String>,
        reason: String,
    },
    OutOfMemory(String),
    Workspace(String),
    /// The number of the system's error.
    Write(i32),
    /// TensorRT could build no network at all, or none with these inputs and outputs.
    Unable(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Layer { node, layer, reason } => Self::Rejected {
                node: Some(node.to_string()),
                reason: format!("it rejects a {layer} layer: {reason}"),
            },
            Error::Build(reason) => Self::Rejected { node: None, reason },
            Error::OutOfMemory(reason) => Self::OutOfMemory(reason),
            Error::Workspace(reason) => Self::Workspace(reason),
            Error::Write(error) => Self::Write(error.raw_os_error().unwrap_or(libc::EIO)),
            other => Self::Unable(other.to_string()),
        }
    }
}

pub fn send(mut socket: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = postcard::to_extend(message, vec![0; 8]).map_err(io::Error::other)?;
    let size = frame.len() as u64 - 8;
    frame[..8].copy_from_slice(&size.to_le_bytes());
    socket.write_all(&frame)
}

pub fn receive<T: DeserializeOwned>(mut socket: impl Read) -> io::Result<T> {
    let (mut size, mut message) = ([0; 8], Vec::new());
    socket.read_exact(&mut size)?;
    socket.take(u64::from_le_bytes(size)).read_to_end(&mut message)?;
    postcard::from_bytes(&message).map_err(io::Error::other)
}

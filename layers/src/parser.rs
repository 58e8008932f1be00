//! What the ONNX parser of each TensorRT takes, by onnx-tensorrt's operator tables and changelog.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The oldest TensorRT whose ONNX parser must take an exported model, written `10.3` or `rtx-1.7`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ParserVersion {
    is_rtx: bool,
    number: (u32, u32),
}

/// JetPack 6's.
const OLDEST: (u32, u32) = (10, 3);
/// TensorRT-RTX has no table of its own. This one was tried, and an older one counts as the oldest.
const TRIED_RTX: (u32, u32) = (1, 7);

impl Default for ParserVersion {
    fn default() -> Self {
        Self { is_rtx: false, number: OLDEST }
    }
}

impl ParserVersion {
    /// The parser that takes every layer as it is.
    pub const TRIED_RTX: Self = Self { is_rtx: true, number: TRIED_RTX };

    fn is_at_least(self, number: (u32, u32)) -> bool {
        self.number >= if self.is_rtx { TRIED_RTX } else { number }
    }

    pub fn has_float4(self) -> bool {
        self.is_at_least((10, 8))
    }

    /// Older parsers make a loop of CumSum, with one iteration for each element.
    pub fn has_cumulative(self) -> bool {
        self.is_at_least((10, 8))
    }

    pub fn has_attention(self) -> bool {
        self.is_at_least((10, 14))
    }

    pub fn has_rotary_embedding(self) -> bool {
        self.is_at_least((10, 15))
    }

    /// GridSample on volumes, and with opset 20's name for the cubic mode.
    pub fn samples_every_grid(self) -> bool {
        self.is_at_least((11, 2))
    }
}

impl FromStr for ParserVersion {
    type Err = String;

    /// A patch and a build number, as in `10.3.0.30`, are ignored.
    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let (is_rtx, digits) = lower
            .strip_prefix("rtx")
            .map_or((false, &*lower), |rest| (true, rest.trim_start_matches(['-', '_', ' '])));
        let parts: Result<Vec<u32>, _> = digits.split('.').map(str::parse).collect();
        let parts =
            parts.map_err(|_| format!("`{text}` is no version; write 10.16, 11.1 or rtx-1.7"))?;
        let number = (parts[0], parts.get(1).copied().unwrap_or(0));
        if !is_rtx && number < OLDEST {
            return Err(format!(
                "TensorRT {text} is older than {}, the oldest that is exported for; TensorRT-RTX is written rtx-1.7",
                Self::default()
            ));
        }
        Ok(Self { is_rtx, number })
    }
}

impl fmt::Display for ParserVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}.{}", if self.is_rtx { "rtx-" } else { "" }, self.number.0, self.number.1)
    }
}

impl TryFrom<String> for ParserVersion {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ParserVersion> for String {
    fn from(version: ParserVersion) -> Self {
        version.to_string()
    }
}

use trtforge_tensor::Tensor;

use crate::Graph;

#[derive(Clone, Debug)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    /// A string that is not text.
    Bytes(bytes::Bytes),
    Strings(Vec<String>),
    Tensor(Tensor),
    Graph(Graph),
    /// One of a type that no converter reads.
    Other,
}

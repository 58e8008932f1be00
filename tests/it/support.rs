//! Small ONNX models written in Rust, and a folder to run the command in.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use trtforge::convert::Registry;
use trtforge::{Compiler, DType, Model, Segment, Settings, ShapeOptions, Tensor};
use trtforge_formats::onnx::proto::{self, AttributeType, Message};
use trtforge_formats::onnx::{dtype_to_code, encode_tensor, read_tensor, tensor_to_proto};

/// `name = Operator input input`, where the operator may be `domain::Name`.
pub fn node(line: &str) -> proto::Node {
    let (outputs, call) = line.split_once('=').unwrap();
    let mut words = call.split_whitespace().map(String::from);
    let operator = words.next().unwrap();
    let (domain, op_type) = operator.split_once("::").unwrap_or(("", &operator));
    let output = outputs.split_whitespace().map(String::from).collect();
    proto::Node {
        output,
        domain: domain.into(),
        op_type: op_type.into(),
        input: words.collect(),
        ..Default::default()
    }
}

pub fn int_attribute(name: &str, i: i64) -> proto::Attribute {
    proto::Attribute {
        name: name.into(),
        i: Some(i),
        r#type: AttributeType::Int as i32,
        ..Default::default()
    }
}

pub fn ints_attribute(name: &str, ints: &[i64]) -> proto::Attribute {
    proto::Attribute {
        name: name.into(),
        ints: ints.into(),
        r#type: AttributeType::Ints as i32,
        ..Default::default()
    }
}

pub fn float_attribute(name: &str, f: f32) -> proto::Attribute {
    proto::Attribute {
        name: name.into(),
        f: Some(f),
        r#type: AttributeType::Float as i32,
        ..Default::default()
    }
}

/// `inputs` and `outputs` are names, separated by spaces.
pub fn subgraph(
    name: &str,
    inputs: &str,
    nodes: Vec<proto::Node>,
    outputs: &str,
) -> proto::Attribute {
    let infos = |names: &str| {
        names
            .split_whitespace()
            .map(|name| proto::ValueInfo { name: name.into(), r#type: None })
            .collect()
    };
    let graph = proto::Graph {
        name: name.into(),
        node: nodes,
        input: infos(inputs),
        output: infos(outputs),
        ..Default::default()
    };
    proto::Attribute {
        name: name.into(),
        g: Some(graph.into()),
        r#type: AttributeType::Graph as i32,
        ..Default::default()
    }
}

/// `shape` is lengths and names, separated by spaces.
pub fn value(name: &str, dtype: DType, shape: &str) -> proto::ValueInfo {
    let dim = |word: &str| proto::Dimension {
        dim_value: word.parse().ok(),
        dim_param: word.parse::<i64>().err().map(|_| word.into()),
    };
    let shape = Some(proto::Shape { dim: shape.split_whitespace().map(dim).collect() });
    let tensor_type = Some(proto::TensorType { elem_type: dtype_to_code(dtype), shape });
    proto::ValueInfo { name: name.into(), r#type: Some(proto::Type { tensor_type }) }
}

#[derive(Clone)]
pub struct Onnx {
    pub graph: proto::Graph,
    pub functions: Vec<proto::Function>,
    pub opset: i64,
}

impl Onnx {
    /// A model with the float input `x` of this shape, these nodes, and the output `y`.
    pub fn new(shape: &str, nodes: &[&str]) -> Self {
        let graph = proto::Graph {
            input: vec![value("x", DType::Float32, shape)],
            node: nodes.iter().map(|line| node(line)).collect(),
            output: vec![proto::ValueInfo { name: "y".into(), r#type: None }],
            ..Default::default()
        };
        Self { graph, functions: Vec::new(), opset: 18 }
    }

    pub fn constant(mut self, name: &str, tensor: Tensor) -> Self {
        self.graph.initializer.push(tensor_to_proto(name, &tensor));
        self
    }

    pub fn attribute(mut self, node: usize, attribute: proto::Attribute) -> Self {
        self.graph.node[node].attribute.push(attribute);
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let opset_import = vec![proto::OperatorSet { domain: String::new(), version: self.opset }];
        proto::Model {
            ir_version: 10,
            graph: Some(self.graph.clone()),
            opset_import,
            functions: self.functions.clone(),
            ..Default::default()
        }
        .encode_to_vec()
    }

    pub fn try_read(&self) -> Result<Model, trtforge_formats::ReadError> {
        trtforge::read_model(&Folder::new().write("model.onnx", self.bytes()))
    }

    pub fn compile_by(&self, compiler: &Compiler) -> Result<Segment, trtforge::Error> {
        Ok(compiler.compile(&self.try_read()?)?.segments()[0].clone())
    }

    pub fn compile_with(&self, registry: &Arc<Registry>) -> Result<Segment, trtforge::Error> {
        self.compile_by(&Compiler::default().converters(registry.clone()))
    }

    pub fn try_compile(&self, dims: &[&str]) -> Result<Segment, trtforge::Error> {
        self.compile_by(&Compiler::new(with_dims(dims)))
    }

    pub fn compile(&self, dims: &[&str]) -> Segment {
        self.try_compile(dims).unwrap()
    }
}

/// `dims` are as for `--dim`. The cache is off.
pub fn with_dims(dims: &[&str]) -> Settings {
    let dims = dims.iter().map(|dim| dim.parse().unwrap()).collect();
    let shapes = vec![ShapeOptions { dims, ..ShapeOptions::default() }];
    Settings { shapes, cache: trtforge::CacheSettings::off(), ..Settings::default() }
}

pub fn floats(values: &[f32]) -> Tensor {
    Tensor::vector(values.to_vec())
}

/// A temporary folder, which is the working directory of the commands run in it.
pub struct Folder(tempfile::TempDir);

pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self
    }

    /// Status 1, and after any notes an error that holds `cause`.
    #[track_caller]
    pub fn ends_with_error(&self, cause: &str) {
        let last = self.stderr.lines().last().unwrap_or_default();
        assert!(
            self.status == Some(1) && last.starts_with("error: ") && last.contains(cause),
            "{}",
            self.stderr
        );
    }

    /// Status 1, and one error on stderr that holds `cause`.
    #[track_caller]
    pub fn fails_with(&self, cause: &str) {
        assert_eq!(self.status, Some(1), "{}", self.stderr);
        assert!(
            self.stderr.starts_with("error: ") && self.stderr.lines().count() == 1,
            "{}",
            self.stderr
        );
        assert!(self.stderr.contains(cause), "`{cause}` is not in: {}", self.stderr);
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With the model as `model.onnx`.
    pub fn with(model: &Onnx) -> Self {
        let folder = Self::new();
        folder.write("model.onnx", model.bytes());
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Writes `in/input_0.pb`.
    pub fn input(&self, name: &str, tensor: &Tensor) {
        self.write("in/input_0.pb", encode_tensor(name, tensor));
    }

    /// Reads `out/output_0.pb`.
    pub fn output(&self) -> (String, Tensor) {
        read_tensor(&self.path("out/output_0.pb")).unwrap()
    }

    /// `arguments` are separated by spaces.
    pub fn command_of(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .args(arguments.split(' '))
            .current_dir(self.0.path())
            .env("XDG_CACHE_HOME", self.path("cache"));
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        self.command_of(BINARY, arguments)
    }

    pub fn run(&self, arguments: &str) -> Finished {
        Finished::of(&mut self.command(arguments))
    }
}

pub const BINARY: &str = env!("CARGO_BIN_EXE_trtforge");
pub const RUN: &str = "run model.onnx --device cpu --inputs in --outputs out";

/// `cargo test` builds the examples beside the binary.
pub fn example(name: &str) -> PathBuf {
    Path::new(BINARY).with_file_name("examples").join(name)
}

pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

//! Tensor files, written and read back by NumPy itself.

use std::path::Path;

use trtforge::DType;
use trtforge_formats::onnx::proto;

use crate::support::{Finished, Folder, Onnx, RUN, floats, value};

const ARRAYS: &str = "
import numpy as np
grid = np.arange(24).reshape(2, 3, 4)
arrays = {
    'fortran': np.asfortranarray(grid.astype('f4')), 'big': grid.astype('>i8'), 'both': grid.astype('>f2').T,
    'scalar': np.float32(2.5), 'truth': grid % 3 == 0, 'empty': np.zeros((0, 2), 'u1'), 'a/b': np.int32(-7),
}
def same(read):
    for name, array in arrays.items():
        own = read(name + '.copy')
        assert own.dtype.name == array.dtype.name and own.shape == array.shape and (own == array).all(), name
";

fn python(folder: &Folder, program: &str) {
    let python = Path::new(&std::env::var_os("VIRTUAL_ENV").unwrap()).join("bin/python");
    Finished::of(folder.command_of(python, "-c").arg(format!("{ARRAYS}{program}"))).succeeds();
}

#[test]
#[ignore = "needs NumPy; run `cargo xtask test`"]
fn arrays_come_back_as_they_went_in() {
    use DType::*;
    let inputs = [
        ("fortran", Float32, "2 3 4"),
        ("big", Int64, "2 3 4"),
        ("both", Float16, "4 3 2"),
        ("scalar", Float32, ""),
        ("truth", Bool, "2 3 4"),
        ("empty", UInt8, "0 2"),
        ("a/b", Int32, ""),
    ];
    let mut model = Onnx::new("", &[]);
    model.graph.input = inputs.map(|(name, dtype, shape)| value(name, dtype, shape)).into();
    model.graph.node = inputs
        .map(|(name, ..)| crate::support::node(&format!("{name}.copy = Identity {name}")))
        .into();
    model.graph.output = inputs
        .map(|(name, ..)| proto::ValueInfo { name: format!("{name}.copy"), r#type: None })
        .into();
    let folder = Folder::with(&model);
    ["in", "packed"].into_iter().for_each(|name| std::fs::create_dir(folder.path(name)).unwrap());
    python(
        &folder,
        "np.savez('plain.npz', **arrays)\n\
         np.savez_compressed('packed/inputs.npz', **arrays)\n\
         for name in arrays: np.save('in/' + name.replace('/', '_'), arrays[name])",
    );
    for (inputs, outputs) in [("in", "1.npz"), ("plain.npz", "2.npz"), ("packed", "out --npy")] {
        folder
            .run(&format!("run model.onnx --device cpu --inputs {inputs} --outputs {outputs}"))
            .succeeds();
    }
    python(
        &folder,
        "same(np.load('1.npz').get); same(np.load('2.npz').get)\n\
         same(lambda name: np.load('out/' + name.replace('/', '_') + '.npy'))",
    );
    folder
        .run("run model.onnx --device cpu --inputs plain.npz --outputs plain.npz")
        .fails_with("being read");
    folder
        .run("run model.onnx --device cpu --inputs packed --outputs packed/inputs.npz")
        .fails_with("being read");
}

#[test]
fn an_outputs_name_cannot_lead_out_of_the_folder() {
    let mut model = Onnx::new("1", &["../y = Relu x"]);
    model.graph.output[0].name = "../y".into();
    let folder = Folder::with(&model);
    folder.input("x", &floats(&[1.0]));
    folder.run(&format!("{RUN} --npy")).succeeds();
    assert!(folder.path("out/.._y.npy").exists() && !folder.path("y.npy").exists());
}

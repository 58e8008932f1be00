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
        copy = read(name + '.copy')
        assert copy.dtype.name == array.dtype.name and copy.shape == array.shape and (copy == array).all(), name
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

#[test]
#[ignore = "needs NumPy; run `cargo xtask test`"]
fn tensors_are_taken_as_numpy_users_save_them() {
    let folder = Folder::with(&Onnx::new("n", &["y = Neg x"]));
    python(
        &folder,
        "import os; x = np.array([1.0, 2.5]); os.mkdir('upper'); os.mkdir('samples')\n\
         np.savez('double.npz', x=x); np.savez('unnamed.npz', x); np.save('single.npy', x)\n\
         np.savez('extra.npz', x=x, labels=np.array(['a', 'b']), notes=np.array([{}]))\n\
         np.savez('case.npz', X=x); np.savez('both.npz', x=x, X=-x); np.save(open('upper/X.NPY', 'wb'), x)\n\
         np.savez('two.npz', x, x); np.savez('other.npz', data=x)\n\
         np.savez('samples/a.npz', x=x); np.save('samples/b.npy', x[:1] * 1e4)",
    );
    let run = |inputs: &str| folder.run(&RUN.replace("inputs in", &format!("inputs {inputs}")));
    for inputs in
        ["double.npz", "unnamed.npz", "single.npy", "extra.npz", "case.npz", "both.npz", "upper"]
    {
        let stderr = run(inputs).succeeds().stderr;
        assert_eq!(folder.output().1, floats(&[-1.0, -2.5]), "{inputs}");
        assert_eq!(
            stderr.contains("which the model does not take"),
            ["extra.npz", "both.npz"].contains(&inputs)
        );
        folder.run(&format!("check model.onnx --precision fp16 --calibrate {inputs}")).succeeds();
    }
    run("two.npz").fails_with("no input is named `arr_0`, `arr_1`");
    run("other.npz").fails_with("no input is named `data`");
    folder.run("check model.onnx --precision fp16 --calibrate samples --half-io").succeeds();
    folder.run("check model.onnx --precision fp16 --calibrate samples --dim n=2").succeeds();
}

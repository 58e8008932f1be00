//! The forms in which samples are saved, and samples that change.

use trtforge::{Compiler, Notice, Observer, Precision, Tensor};
use trtforge_formats::{encode_npy, encode_npz};

use super::{Task, WIDTH, perceptron, random, rows, weights};
use crate::support::{Folder, Onnx, files_under};

fn with_input(name: &str, shape: &str) -> Folder {
    let mut model = Onnx::new(shape, &[&format!("y = MatMul {name} w")]).constant("w", weights(1));
    model.graph.input[0].name = name.into();
    Folder::with(&model)
}

fn notes(folder: &Folder, samples: &str) -> String {
    folder
        .run(&format!("check model.onnx --precision int8 --no-cache --calibrate {samples}"))
        .succeeds()
        .stderr
}

#[test]
fn a_fixed_batch_takes_its_samples_joined_or_stacked() {
    let folder = with_input("x", "2 64");
    for (shape, count) in [(&[32, WIDTH][..], 12), (&[16, 2, WIDTH], 12), (&[31, WIDTH], 12)] {
        let all = random(shape, 5, |_, x| x);
        folder.write("all.npy", encode_npy(&all).unwrap());
        folder.write("all.npz", encode_npz([("x", &all)]).unwrap());
        for file in ["all.npy", "all.npz"] {
            let notes = notes(&folder, file);
            assert!(
                notes.contains(&format!("on {count} samples, with 4 more")),
                "{shape:?}: {notes}"
            );
        }
    }
}

#[test]
fn numbered_files_are_samples_even_if_one_has_the_name_of_the_input() {
    let folder = with_input("input_1", "n 64");
    for seed in 0..16 {
        folder.write(&format!("samples/input_{seed}.npy"), encode_npy(&rows(seed)).unwrap());
    }
    assert!(notes(&folder, "samples").contains("on 12 samples, with 4 more"));
}

#[test]
fn what_was_measured_on_samples_that_changed_is_not_kept() {
    struct Rewriter(std::path::PathBuf, Tensor);
    impl Observer for Rewriter {
        fn notice(&self, _: &Notice) {
            std::fs::write(&self.0, trtforge_formats::onnx::encode_tensor("x", &self.1)).unwrap();
        }
    }
    let task = Task::new(perceptron(), rows);
    let mut settings = task.settings(Precision::Int8, None);
    settings.cache =
        trtforge::CacheSettings { folder: Some(task.folder.path("kept")), ..Default::default() };
    let small = random(&[16, WIDTH], 1, |_, x| x / 100.0);
    let compiler = Compiler::new(settings)
        .observer(std::sync::Arc::new(Rewriter(task.folder.path("samples/100/input_0.pb"), small)));
    let error = compiler.compile(&task.model.try_read().unwrap()).err().unwrap().to_string();
    assert!(error.contains("100/input_0.pb changed while it was in use"), "{error}");
    assert!(
        !task.folder.path("kept").exists() || files_under(&task.folder.path("kept")).is_empty()
    );
}

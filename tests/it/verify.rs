//! `trtforge verify`.

use trtforge::convert::{Builder, Converter, Op, Registry};
use trtforge::{DType, Model, Options, Profile, Tensor};
use trtforge_fallback::Error;
use trtforge_runtime::sample_tensor;
use trtforge_verify::{Tolerance, generate_inputs, locate};

use crate::support::{Finished, Folder, Onnx, example, value};

fn model() -> Onnx {
    Onnx::new("n 4", &["a = Mul x w", "b = Neg a", "c = Softsign b", "y = Add c x"])
        .constant("w", Tensor::scalar(3f32))
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_right_model_agrees_at_both_ends_of_its_range() {
    let folder = Folder::with(&model());
    let stdout = folder.run("verify model.onnx --dim n=1:2:9 --repro repro").succeeds().stdout;
    assert!(
        stdout.contains("x[1, 4]")
            && stdout.contains("x[9, 4]")
            && stdout.contains("y: relative error"),
        "{stdout}"
    );
    assert!(!folder.path("repro").exists());
    folder.run("verify model.onnx").fails_with("--dim n=MIN:OPT:MAX");
    folder.run("verify model.onnx --dim n=2 --repro .").fails_with("new or empty folder");
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_planted_wrong_converter_is_named_with_a_repro() {
    let folder = Folder::with(&model());
    let planted = |arguments: &str| {
        Finished::of(&mut folder.command_of(example("wrong_converter"), arguments))
    };
    let finished = planted("verify model.onnx --dim n=1:2:9 --repro repro");
    assert_eq!(finished.status, Some(4), "{}", finished.stderr);
    assert!(
        finished.stdout.contains("first node that diverges is `c` (Softsign)"),
        "{}",
        finished.stdout
    );

    assert_eq!(
        trtforge::read_model(&folder.path("repro/model.onnx")).unwrap().graph.nodes.len(),
        1
    );
    let again = "verify repro/model.onnx --inputs repro/test_data_set_0";
    assert_eq!(planted(again).status, Some(4));
    folder.run(again).succeeds();
    planted("verify model.onnx --dim n=1:2:9 --fallback --keep-out-node c").succeeds();
}

#[test]
#[ignore = "needs ONNX Runtime; run `cargo xtask test`"]
fn a_fault_that_needs_a_dynamic_shape_keeps_it_in_the_repro() {
    let registry = Registry::default();
    let only_fixed = |op: &Op, b: &Builder| {
        b.mul(op.input(0)?, if op.input(0)?.shape()[0].fixed().is_some() { -1 } else { 1 })
    };
    registry.register(Converter::new(["Neg"], 1.., only_fixed)).unwrap();
    let onnx = Onnx::new("n 4", &["y = Neg x"]);
    let (model, profile) = (onnx.try_read().unwrap(), onnx.compile(&["n=1:2:3"]).profile);
    let mut run = |part: &Model, profile: Profile, inputs: &[Tensor]| {
        Ok::<_, Error>(
            trtforge::compile(part, profile, Options::default(), &registry)?.run_on_cpu(inputs)?,
        )
    };
    let inputs = [sample_tensor(DType::Float32, &[2, 4], 0)];
    let found = locate(&model, &profile, &inputs, Tolerance::of(&model, DType::Float32), &mut run)
        .unwrap()
        .unwrap();
    assert!(found.node == "y" && found.repro.profile.inputs[0].is_dynamic());
}

#[test]
fn generated_ids_fit_their_table_and_masks_pad() {
    let mut onnx = Onnx::new("", &["same = Identity ids", "y = Gather table same"])
        .constant("table", sample_tensor(DType::Float32, &[7, 2], 0));
    onnx.graph.input =
        ["ids", "attention_mask"].map(|name| value(name, DType::Int64, "8 50")).into();
    let inputs = generate_inputs(&onnx.try_read().unwrap(), &onnx.compile(&[]).profile, true, 0);
    let (ids, mask) = (inputs[0].to_i64(), inputs[1].to_i64());
    assert_eq!((ids.iter().min(), ids.iter().max()), (Some(&0), Some(&6)));
    assert!(
        mask.contains(&0)
            && mask
                .chunks(50)
                .all(|row| row[0] == 1 && row.is_sorted_by(|a, b| a >= b) && row[49] >= 0)
    );
}

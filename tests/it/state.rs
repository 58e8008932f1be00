//! Outputs that are the next run's inputs, and a decoder's session.

use std::path::PathBuf;

use trtforge::{Compiler, DType, Device, Error, Session, Settings, Tensor};

use crate::support::{Folder, Onnx, floats, int_attribute, value, with_dims};

/// `y` is twice the sum of each `x` so far.
pub fn running_sum() -> Onnx {
    let mut model = Onnx::new("2", &["next = Add x sum", "y = Add next next"]);
    model.graph.input.push(value("sum", DType::Float32, "2"));
    model.graph.output.push(value("next", DType::Float32, "2"));
    model
}

/// A model of the set `decoders`.
pub fn decoder(name: &str) -> PathBuf {
    let cases = std::env::var_os("TRTFORGE_TEST_CASES").expect("`cargo xtask test` sets it");
    PathBuf::from(cases).join("decoders").join(name).join("model.onnx")
}

fn carrying(model: &Onnx, output: &str, input: &str) -> trtforge::Result<trtforge::Compiled> {
    let settings = Settings { state: [(output.into(), input.into())].into(), ..with_dims(&[]) };
    Compiler::new(settings).compile(&model.try_read()?)
}

fn add(session: &mut Session) -> Vec<Tensor> {
    session.run(&[floats(&[1.0, 2.0])]).unwrap()
}

#[test]
fn state_starts_at_zero_or_at_its_default_and_each_session_has_its_own() {
    let with_default = running_sum().constant("sum", floats(&[10.0, 20.0]));
    for (model, [a, b]) in [(running_sum(), [0.0, 0.0]), (with_default, [20.0, 40.0])] {
        let compiled = carrying(&model, "next", "sum").unwrap();
        let [mut one, mut other] = [(); 2].map(|()| compiled.session(Device::Cpu).unwrap());
        let (first, second) = ([floats(&[a + 2.0, b + 4.0])], [floats(&[a + 4.0, b + 8.0])]);
        assert_eq!([add(&mut one), add(&mut one), add(&mut other)], [&first, &second, &first]);
        one.reset().unwrap();
        assert_eq!([add(&mut one), add(&mut other)], [first, second]);
    }
}

#[test]
fn state_that_cannot_be_kept_is_refused() {
    let error =
        |model: &Onnx, output, input| carrying(model, output, input).err().unwrap().to_string();
    assert!(error(&running_sum(), "nest", "sum").contains("no output `nest`"));
    assert!(error(&running_sum(), "next", "some").contains("no input `some`"));
    let mut growing = running_sum().attribute(0, int_attribute("axis", 0));
    (growing.graph.node[0].op_type, growing.graph.output[1].r#type) = ("Concat".into(), None);
    assert!(error(&growing, "next", "sum").contains("its next value is float32[4]"));

    let folder = Folder::with(&running_sum());
    for command in ["export", "triton", "build --fallback"] {
        folder
            .run(&format!("{command} model.onnx -o out --state next=sum"))
            .fails_with("keeps state");
    }
    folder.run("check model.onnx --context 8").fails_with("the model has no cache");
}

#[test]
fn a_cache_that_does_more_than_grow_is_refused_with_the_reason() {
    let refusal = |nodes: &[&str]| {
        let mut model = Onnx::new("1 tokens 2", &[&["present = Concat past x"], nodes].concat());
        model = model.attribute(0, int_attribute("axis", 1));
        model.graph.input.push(value("past", DType::Float32, "1 earlier 2"));
        model.graph.output.push(value("present", DType::Float32, "1 all 2"));
        let settings = Settings { context: Some(8), ..with_dims(&[]) };
        model.compile_by(&Compiler::new(settings)).err().map(|error| error.to_string())
    };
    assert_eq!(refusal(&["y = ReduceSum present"]), None);
    assert!(
        refusal(&["y = ReduceSum past"]).unwrap().contains("reads `past` before the new tokens")
    );
    assert!(refusal(&["y = Relu present"]).unwrap().contains("output `y` grows"));
}

/// The inputs for the tokens of each sequence from `start` on. Token 0 is padding.
fn step(sequences: &[&[i64]], start: usize) -> [Tensor; 3] {
    let each = |from: usize, of: &dyn Fn(&[i64], usize) -> i64| {
        let values =
            sequences.iter().flat_map(|tokens| (from..tokens.len()).map(|at| of(tokens, at)));
        Tensor::new(&[sequences.len(), sequences[0].len() - from], values.collect())
    };
    let position =
        |tokens: &[i64], at| tokens[..at].iter().filter(|&&token| token != 0).count() as i64;
    [
        each(start, &|tokens, at| tokens[at]),
        each(0, &|tokens, at| tokens[at].min(1)),
        each(start, &position),
    ]
}

fn session(name: &str, context: usize) -> Session {
    let compiler =
        Compiler::new(Settings { context: Some(context), ..with_dims(&["batch=1:1:2"]) });
    compiler
        .compile(&trtforge::read_model(&decoder(name)).unwrap())
        .unwrap()
        .session(Device::Cpu)
        .unwrap()
}

#[test]
#[ignore = "needs the generated cases; run `cargo xtask test`"]
fn padded_and_reordered_sequences_get_the_logits_that_they_have_alone() {
    for name in ["concat", "guarded", "window_slopes_and_cap"] {
        let mut session = session(name, 8);
        session.run(&step(&[&[0, 0, 5], &[1, 2, 3]], 0)).unwrap();
        session.reorder(&[1, 0]).unwrap();
        let together = session.run(&step(&[&[1, 2, 3, 4], &[0, 0, 5, 6]], 3)).unwrap().remove(0);
        for (row, tokens) in [&[1, 2, 3, 4][..], &[5, 6]].into_iter().enumerate() {
            session.reset().unwrap();
            let alone = session.run(&step(&[tokens], 0)).unwrap().remove(0);
            for (a, b) in alone.to_f32().iter().zip(&*together.rows(row..row + 1).to_f32()) {
                assert!((a - b).abs() < 1e-4, "{name}: {a} is not {b}");
            }
        }
    }
}

#[test]
#[ignore = "needs the generated cases; run `cargo xtask test`"]
fn a_refused_step_leaves_the_caches_as_they_were() {
    let mut session = session("concat", 4);
    session.run(&step(&[&[1, 2, 3]], 0)).unwrap();
    let too_long = session.run(&step(&[&[1, 2, 3, 4, 5]], 3));
    assert!(matches!(too_long, Err(Error::ContextFull { length: 5, capacity: 4 })));
    let short_mask = session.run(&step(&[&[1, 2]], 1)).unwrap_err().to_string();
    assert!(short_mask.contains("must be 4, for 3 tokens so far"), "{short_mask}");
    session.run(&step(&[&[1, 2, 3, 4]], 3)).unwrap();
    assert!(matches!(
        session.run(&step(&[&[1]], 0)),
        Err(Error::ContextFull { length: 5, capacity: 4 })
    ));
    assert_eq!(session.context(), Some((4, 4)));
}

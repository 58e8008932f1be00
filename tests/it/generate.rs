//! `generate`, and the other commands on a decoder's folder.

use serde_json::{Value, json};
use trtforge::{Compiler, Device, GenerationSettings, Settings, Tensor};

use crate::state::decoder;
use crate::support::{Finished, Folder, with_dims};

const TEMPLATE: &str =
    "{% for m in messages %}{{ bos_token }} {{ m.content.strip() }} {% endfor %}w9";
/// ONNX Runtime's first tokens after `w7`.
pub fn expected() -> Vec<u64> {
    let pairs = std::fs::read(decoder("concat").with_file_name("tokens.json")).unwrap();
    serde_json::from_slice::<Vec<[Vec<u64>; 2]>>(&pairs).unwrap()[0][1].clone()
}

/// Writes the folder `chat`, whose tokens are `<s>` and the words `w1` to `w39`.
pub fn write_chat_model(folder: &Folder) {
    let words = (1..40).map(|id| (format!("w{id}"), json!(id))).chain([("<s>".into(), json!(0))]);
    let start = json!({
        "id": 0, "content": "<s>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let tokenizer = json!({
        "added_tokens": [start],
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "vocab": Value::from_iter(words), "unk_token": "w1" },
    });
    folder.write("chat/model.onnx", std::fs::read(decoder("concat")).unwrap());
    folder.write("chat/tokenizer.json", tokenizer.to_string());
    let config = json!({ "bos_token": "<s>", "chat_template": TEMPLATE });
    folder.write("chat/tokenizer_config.json", config.to_string());
}

fn chat() -> Folder {
    let folder = Folder::new();
    write_chat_model(&folder);
    folder
}

fn generate(folder: &Folder, words: &[&str]) -> Finished {
    Finished::of(folder.command("generate chat --device cpu --max-new-tokens 12").args(words))
}

fn tokens(folder: &Folder, words: &[&str]) -> Value {
    generate(folder, &[words, &["--json"]].concat()).succeeds().json()["tokens"].take()
}

#[test]
#[ignore = "needs the generated cases; run `cargo xtask test`"]
fn a_prompt_goes_through_the_template_and_ends_at_a_stop_token() {
    let (folder, expected) = (chat(), expected());
    let text =
        Vec::from_iter(expected.iter().filter(|&&id| id != 0).map(|id| format!(" w{id}"))).concat();
    let raw = generate(&folder, &["--raw", "--prompt", "w7"]).succeeds();
    assert_eq!(raw.stdout, text + "\n");
    assert!(raw.stderr.contains("12 tokens on the CPU, after a prompt of 1"), "{}", raw.stderr);
    let conversation = tokens(&folder, &["--system", "w2", "--prompt", " w3 w4 "]);
    assert_eq!(conversation, tokens(&folder, &["--tokens", "0,2,0,3,4,9"]));

    let end = expected.iter().position(|&id| id == expected[3]).unwrap();
    folder.write(
        "chat/generation_config.json",
        json!({ "eos_token_id": [99, expected[3]] }).to_string(),
    );
    assert_eq!(tokens(&folder, &["--tokens", "7"]), json!(expected[..=end]));
}

#[test]
#[ignore = "needs the generated cases; run `cargo xtask test`"]
fn a_message_cannot_write_special_tokens_or_run_as_a_template() {
    let folder = chat();
    let compiled = Compiler::new(Settings { context: Some(8), ..with_dims(&[]) });
    let model = trtforge::read_model(&folder.path("chat/model.onnx")).unwrap();
    let tokenizer = compiled.compile(&model).unwrap().tokenizer().unwrap();
    let mut tokens = tokenizer.encode_chat(&[("user", "w2 <s> {{bos_token}}")]).unwrap();
    tokens.dedup();
    assert_eq!(tokens, [0, 2, 1, 9]);
}

#[test]
#[ignore = "needs the generated cases; run `cargo xtask test`"]
fn bad_requests_and_files_name_their_cause() {
    let folder = chat();
    for (words, cause) in [
        ("--tokens 1,2 --context 8", "13 tokens, and the context is 8"),
        ("--tokens 1 --context 100", "a table of 64 positions"),
        ("--tokens 40", "the index 40 is out of range"),
        ("--tokens 1 --temperature -1", "the temperature must be 0 or more"),
        ("--tokens 1 --top-k 3", "need a --temperature"),
        ("--tokens 1 --temperature 1 --top-p 0", "top-p must be above 0"),
        ("--raw --prompt ", "the prompt has no tokens"),
    ] {
        generate(&folder, &Vec::from_iter(words.split(' '))).fails_with(cause);
    }
    folder.write("chat/chat_template.jinja", "{{ raise_exception('no system') }}");
    generate(&folder, &["--prompt", "w1"]).fails_with("no system");
    folder.write("chat/tokenizer.json", "{");
    generate(&folder, &["--prompt", "w1"]).fails_with("tokenizer.json");
}

#[test]
#[ignore = "needs the generated cases; run `cargo xtask test`"]
fn draws_follow_the_distribution_that_the_settings_leave() {
    const DRAWS: u64 = 2000;
    let compiler = Compiler::new(Settings { context: Some(2), ..with_dims(&[]) });
    let compiled = compiler.compile(&trtforge::read_model(&decoder("concat")).unwrap()).unwrap();
    let mut session = compiled.session(Device::Cpu).unwrap();
    let inputs = [7i64, 1, 0].map(|value| Tensor::new(&[1, 1], vec![value]));
    let logits = session.run(&inputs).unwrap()[0].to_f32().into_owned();
    for (temperature, top_k, top_p) in
        [(1.0, 0, 1.0), (3.0, 4, 1.0), (2.0, 10, 0.6), (1.0, 0, 0.01)]
    {
        let mut odds =
            Vec::from_iter(logits.iter().map(|logit| (logit / temperature).exp()).enumerate());
        odds.sort_by(|a, b| b.1.total_cmp(&a.1));
        odds.truncate(if top_k == 0 { usize::MAX } else { top_k });
        let sum = |odds: &[(usize, f32)]| odds.iter().map(|(_, odds)| odds).sum::<f32>();
        odds.truncate(
            (1..odds.len()).find(|&n| sum(&odds[..n]) >= top_p * sum(&odds)).unwrap_or(usize::MAX),
        );

        let mut counts = vec![0.0; logits.len()];
        for seed in 0..DRAWS {
            let settings =
                GenerationSettings { temperature, top_k, top_p, seed, ..Default::default() };
            counts[session.generate(&[7], &settings).unwrap().next().unwrap().unwrap() as usize] +=
                1.0;
        }
        for (token, count) in counts.into_iter().enumerate() {
            let own = odds.iter().find(|(other, _)| *other == token).map_or(0.0, |(_, odds)| *odds);
            let mean = DRAWS as f32 * own / sum(&odds);
            assert!(
                (count - mean).abs() <= 5.0 * mean.sqrt(),
                "token {token}: {count}, for {mean}"
            );
        }
    }
}

#[test]
#[ignore = "needs ONNX Runtime and the generated cases; run `cargo xtask test`"]
fn verify_compares_steps_of_a_model_that_a_text_has_calibrated() {
    let folder = chat();
    folder.write(
        "text.txt",
        Vec::from_iter((0..90).map(|at| format!("w{} ", at * 7 % 39 + 1))).concat(),
    );
    let printed = folder
        .run("verify chat --context 24 --precision int8 --calibrate text.txt")
        .succeeds()
        .stdout;
    assert!(printed.matches("Inputs: input_ids[1, 1]").count() >= 3, "{printed}");
    assert_eq!(
        folder.run("verify chat --context 24 --precision fp16 --tolerance 1e-7").status,
        Some(4)
    );
}

#[cfg(feature = "tensorrt")]
#[test]
#[ignore = "needs TensorRT and the generated cases; run `cargo xtask test`"]
fn no_kernel_of_the_decode_step_copies_a_cache() {
    let folder = Folder::new();
    for name in ["concat", "guarded", "attention", "group_query"] {
        folder.write("model.onnx", std::fs::read(decoder(name)).unwrap());
        let report =
            folder.run("inspect model.onnx --context 64 --precision fp16 --json").succeeds().json();
        for kernel in report["decode"]["kernels"].as_array().unwrap() {
            let mut written = kernel["outputs"].as_array().unwrap().iter();
            let size = |tensor: &Value| {
                tensor["shape"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(Value::as_u64)
                    .product::<u64>()
            };
            assert!(written.all(|tensor| size(tensor) < 2 * 64 * 16), "{name}: {kernel}");
        }
        assert!(report["prefill"]["totals"]["launches"].as_u64() > Some(0));
    }
}

#[test]
fn a_stored_decoder_of_format_2_opens() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/data/decoder-format-2.onnx");
    let artifact = trtforge::Artifact::load(path).unwrap();
    assert_eq!(artifact.plans(), [&b"ftrt\xff plan"[..]]);
    assert_eq!(artifact.tokenizer().unwrap().encode_chat(&[("user", "w3")]).unwrap(), [0, 3, 9]);
    assert_eq!(artifact.generation_settings().stop_tokens, [5]);
}

//! Imports inside `src` run one way.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// Each module may import only those before it.
const ORDER: &str = "allocator text ranges precision difference startup reports error shapes settings \
    observer progress files cache samples made_up tokenizer trace onnx_runtime requirements doctor \
    weights segment partition compile \
    artifact build session generation inspect export verify bench triton \
    cli lib main";

fn rust_files(path: PathBuf) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| rust_files(entry.unwrap().path())).collect(),
        Err(_) => {
            path.extension().filter(|&end| end == "rs").map(|_| path.clone()).into_iter().collect()
        }
    }
}

#[test]
fn a_module_imports_only_those_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let rank = |module: &str| ORDER.split_whitespace().position(|other| other == module);
    let [exports, paths, words, comments] =
        [r"\npub use (\w+)::([^;]+);", r"crate::(\w+|\{[^;]+\})", r"\w+", "//.*"]
            .map(|text| Regex::new(text).unwrap());
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let mut owners = HashMap::from([("report", "lib")]);
    for (_, [module, names]) in exports.captures_iter(&lib).map(|found| found.extract()) {
        owners.extend(words.find_iter(names).map(|name| (name.as_str(), module)));
    }
    let mut upward = Vec::new();
    for file in rust_files(root.clone()) {
        let top = file.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap();
        let own =
            rank(top.trim_end_matches(".rs")).unwrap_or_else(|| panic!("`{top}` has no place"));
        let code = comments.replace_all(&fs::read_to_string(&file).unwrap(), "").into_owned();
        let names = paths
            .captures_iter(&code)
            .flat_map(|found| words.find_iter(found.get(1).unwrap().as_str()));
        let names = names
            .map(|name| name.as_str())
            .filter(|name| rank(owners.get(name).unwrap_or(name)) > Some(own));
        upward.extend(names.map(|name| format!("{} imports {name}", file.display())));
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

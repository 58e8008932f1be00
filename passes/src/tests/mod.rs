//! Each rule's network before and after, as text. A file in `rules` tests one rule:
//!
//! ```text
//! rule: NAME                 then a network, as `parse` reads it
//! -- becomes: TITLE          then changes to that network, a line `=>`, and the network after the rule
//! -- declines: REASON        then changes, after which the rule gives this reason
//! -- stays: TITLE            then changes, after which the rule has nothing to do
//! ```
//!
//! A change replaces the line with the same result, adds a line, or is `* OLD -> NEW` for all lines.
//! `TRTFORGE_BLESS=1` writes each network after its rule into the files.

mod parse;

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use parse::{parse, random};
use regex::Regex;
use trtforge_layers::Network;
use trtforge_tensor::DType;

use crate::precision::{Policy, TypePlan};
use crate::quantization::{Group, Plan, Scheme, Sites};
use crate::rewrite::Graph;
use crate::{Options, fuse, legalize, precision, recognise, state};

/// The tokens that a cache in a test holds. Further rows are spare.
const CAPACITY: usize = 6;

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn sources(extension: &str) -> Vec<(PathBuf, String)> {
    let paths = files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).into_iter();
    let paths = paths.filter(|path| path.extension().is_some_and(|own| own == extension));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn changed(base: &str, changes: &str) -> String {
    let result = |line: &str| line.split([':', '=']).next().unwrap().trim().to_owned();
    let mut lines: Vec<String> = base.lines().map(String::from).collect();
    // From the last, so that each added line finds its reader.
    for change in changes.lines().rev().filter(|line| !line.is_empty()) {
        let reads = |line: &String| line.split(' ').skip(1).any(|word| word == result(change));
        if let Some((old, new)) = change.strip_prefix("* ").and_then(|rest| rest.split_once(" -> "))
        {
            assert!(lines.iter().any(|line| line.contains(old)), "no line has `{old}`");
            lines.iter_mut().for_each(|line| *line = line.replace(old, new));
        } else if let Some(line) = lines.iter_mut().find(|line| result(line) == result(change)) {
            *line = change.into();
        } else {
            lines.insert(lines.iter().position(reads).unwrap_or(lines.len()), change.into());
        }
    }
    lines.join("\n")
}

/// Applies one rule, and gives the reasons with which it declined.
fn apply(name: &str, network: &mut Network) -> Vec<String> {
    if name == "quantize" {
        let sites = [Sites::of(network, &HashSet::new())];
        let groups = Group::all(&sites, Scheme::INT8_WEIGHTS);
        let candidates: Vec<_> = groups.iter().flat_map(|group| group.narrowest(1)).collect();
        sites[0].simulate(network, &Plan::of(&candidates, false)).unwrap();
        return Vec::new();
    }
    let (options, types) =
        (Options::default(), TypePlan::new(network, Policy::new(DType::Float16).into()));
    let mut decoder = network.clone();
    decoder.state.context = Some(Default::default());
    let stages = [
        recognise::rules(false),
        state::rules(CAPACITY),
        vec![precision::narrow(network, &types, None)],
        fuse::rules(network, &options),
        fuse::rules(&decoder, &options),
        legalize::rules(network, &options),
    ];
    let rule = stages.into_iter().flatten().find(|rule| rule.name == name).expect(name);
    let declined = Graph::rewrite(network, "test", [rule]).unwrap();
    declined.into_iter().map(|declined| declined.reason).collect()
}

/// Runs both networks on the same random inputs. They may differ by the rounding of their narrowest type.
fn assert_same_results(before: &Network, after: &Network) {
    let rng = &mut fastrand::Rng::with_seed(2);
    let input = |port: &trtforge_layers::Port| {
        let shape = before[port.tensor].shape.iter().map(|dim| dim.evaluate(&|_| 3) as usize);
        random(before[port.tensor].dtype, &shape.collect::<Vec<_>>(), rng)
    };
    let inputs: Vec<_> = before.inputs.iter().map(input).collect();
    let tolerance = |ty: &trtforge_layers::TensorType| match ty.dtype {
        DType::Int8 | DType::BFloat16 => 2e-2,
        DType::Float16 => 1e-2,
        _ => 1e-5,
    };
    let tolerance = after.tensors.iter().map(tolerance).fold(0.0, f32::max);
    let [expected, actual] =
        [before, after].map(|network| trtforge_eval::run(network, &inputs).unwrap());
    for (expected, actual) in expected.iter().zip(&actual) {
        assert_eq!((expected.dtype(), expected.shape()), (actual.dtype(), actual.shape()));
        let size = expected.to_f32().iter().fold(0.0, |size, x| x.abs().max(size));
        assert!(size > 0.0 && size.is_finite(), "the test's results show nothing");
        for (expected, actual) in expected.to_f32().iter().zip(&*actual.to_f32()) {
            assert!((expected - actual).abs() <= tolerance * size, "{actual} is not {expected}");
        }
    }
}

/// Gives the section with the network that the rule makes now.
fn check_section(rule: &str, base: &str, section: &str) -> String {
    let (given, _) = section.split_once("=>\n").unwrap_or((section, ""));
    let (title, changes) = given.split_once('\n').unwrap();
    println!("{rule}: {title}");
    let mut before = parse(&changed(base, changes));
    before.remove_dead_layers();
    before.verify().unwrap();
    let mut after = before.clone();
    let reasons = apply(rule, &mut after);
    if title.starts_with("becomes") {
        assert_ne!(before.to_string(), after.to_string(), "it declined with {reasons:?}");
        assert_same_results(&before, &after);
        assert_eq!(parse(&after.to_string()).to_string(), after.to_string(), "the text reads back");
        return format!("{given}=>\n{after}\n");
    }
    assert_eq!(before.to_string(), after.to_string());
    assert_eq!(reasons.first().map(String::as_str), title.strip_prefix("declines: "));
    section.into()
}

fn check_file(path: &Path, text: &str) {
    let mut sections = text.split("-- ");
    let head = sections.next().unwrap();
    let (rule, base) = head.strip_prefix("rule: ").unwrap().split_once('\n').unwrap();
    let sections = sections.map(|section| format!("-- {}", check_section(rule, base, section)));
    let now = format!("{head}{}", sections.collect::<String>()).trim_end().to_owned() + "\n";
    if std::env::var_os("TRTFORGE_BLESS").is_some() {
        fs::write(path, now).unwrap();
    } else {
        assert!(now == text, "{} would be:\n{now}", path.display());
    }
}

#[test]
fn each_rule_does_what_its_file_says() {
    let mut files = sources("txt");
    files.retain(|(path, text)| std::panic::catch_unwind(|| check_file(path, text)).is_err());
    assert!(files.is_empty(), "{:?}", files.iter().map(|(path, _)| path).collect::<Vec<_>>());
}

#[test]
fn each_rule_and_each_reason_has_a_test() {
    let all = |extension: &str, pattern: &str| -> BTreeSet<String> {
        let (files, pattern) = (sources(extension), Regex::new(pattern).unwrap());
        let files = files.iter().filter(|(path, _)| !path.ends_with("tests/mod.rs"));
        files
            .flat_map(|(_, text)| pattern.captures_iter(text).map(|found| found[1].into()))
            .collect()
    };
    assert_eq!(
        all("rs", r#"\b(?:rule|absorb)\(\s*"(.+?)""#),
        all("txt", r"(?s)^rule: ([^\n]+).*\n-- becomes")
    );
    assert_eq!(all("rs", r#"\brequire!\([^"$]+"(.+?)""#), all("txt", r"-- declines: (.+)"));
}

//! From trtexec's lists of shapes to ranges.

use anyhow::{Result, ensure};
use trtforge_graph::{DeclaredDim, DeclaredType, ValueInfo};

use super::{Args, ShapeList};
use crate::cli::terminal::note;
use crate::{Model, Named, Profile, Range, Shape, ShapeOptions};

/// The shapes and values to time an engine with.
pub fn to_time(args: &Args, profile: &Profile) -> Result<ShapeOptions> {
    let (shapes, mut chosen) = (args.shapes.clone().unwrap_or_default(), ShapeOptions::default());
    shapes.check_names(&profile.names())?;
    for input in &profile.inputs {
        if let Some(numbers) = shapes.get(&input.name) {
            add(
                &mut chosen,
                &input.name,
                !input.values.is_empty(),
                Range::exactly(numbers.clone()),
            )?;
        }
    }
    Ok(chosen)
}

/// The ranges to build for, of each optimization profile.
pub fn to_build(args: &Args, model: &Model) -> Result<Vec<ShapeOptions>> {
    let count = args.building.profile.len().max(1);
    let lists = [&args.building.min_shapes, &args.building.opt_shapes, &args.building.max_shapes];
    ensure!(
        args.building.profile.iter().copied().eq(0..args.building.profile.len()),
        "number the profiles from 0, in order"
    );
    ensure!(
        lists.iter().all(|given| given.is_empty() || given.len() == count),
        "give each of --minShapes, --optShapes and --maxShapes once for each --profile"
    );
    let names = model.names(&model.graph.inputs);
    lists
        .into_iter()
        .flatten()
        .chain(&args.shapes)
        .try_for_each(|list| list.check_names(&names))?;
    let of_profile = |number: usize| {
        let mut options = ShapeOptions::default();
        for input in model.graph.inputs.iter().map(|&id| &model[id]) {
            let get = |list: Option<&ShapeList>| list?.get(&input.name).cloned();
            // As in trtexec, a missing end is OPT, and a missing OPT is MAX or else MIN.
            let [min, opt, max] = lists.map(|given| get(given.get(number)));
            let opt = opt
                .or(max.clone())
                .or(min.clone())
                .or_else(|| get(args.shapes.as_ref()))
                .or_else(|| ones(input));
            let range = opt
                .map(|opt| Range::new(min.unwrap_or(opt.clone()), opt.clone(), max.unwrap_or(opt)));
            range
                .map(|range| add(&mut options, &input.name, are_values(input, &range), range))
                .transpose()?;
        }
        Ok(options)
    };
    (0..count).map(of_profile).collect()
}

/// What trtexec makes of a dynamic input that is given no shape.
fn ones(input: &ValueInfo) -> Option<Shape<i64>> {
    let dims = input.declared.as_ref()?.shape.as_ref().filter(|dims| fixed(dims).is_none())?;
    let shape = Shape(dims.iter().map(|dim| dim.fixed().unwrap_or(1) as i64).collect());
    note(format_args!(
        "warning: input `{}` is dynamic and is given no shape, so it is fixed at {shape}",
        input.name
    ));
    Some(shape)
}

fn fixed(dims: &[DeclaredDim]) -> Option<Vec<i64>> {
    dims.iter().map(|dim| Some(dim.fixed()? as i64)).collect()
}

/// Numbers for a vector or scalar of integers are its values, unless they repeat its fixed shape.
fn are_values(input: &ValueInfo, numbers: &Range<Shape<i64>>) -> bool {
    let Some(DeclaredType { dtype, shape: Some(dims) }) = &input.declared else { return false };
    dtype.is_integer()
        && dims.len() <= 1
        && fixed(dims).is_some_and(|shape| *numbers != Range::exactly(Shape(shape)))
}

fn add(
    options: &mut ShapeOptions,
    input: &str,
    are_values: bool,
    numbers: Range<Shape<i64>>,
) -> Result<()> {
    let name = input.to_owned();
    if are_values {
        options.values.push(Named { name, value: numbers });
    } else {
        let sizes = numbers
            .to_string()
            .parse()
            .map_err(|problem| anyhow::anyhow!("input `{input}`: {problem}"))?;
        options.shapes.push(Named { name, value: sizes });
    }
    Ok(())
}

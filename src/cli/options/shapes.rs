//! The options that bound a model's inputs.

use std::str::FromStr;

use anyhow::{Result, ensure};

use crate::{Named, Range, Shape, ShapeOptions};

#[derive(clap::Args)]
#[group(skip)]
pub struct ShapeArgs {
    /// An input's shape (1x3x224x224) or its range (1x8:4x64:16x512); repeat for each input
    #[arg(long = "shape", value_name = "NAME=SHAPE|NAME=MIN:OPT:MAX")]
    shapes: Vec<Named<ByProfile<Range<Shape>>>>,
    /// A named dimension (8) or its range (1:8:32), in every input that has it. A fourth number is a step.
    /// Ranges joined by `/` make several optimization profiles
    #[arg(long = "dim", value_name = "SYMBOL=N|SYMBOL=MIN:OPT:MAX")]
    dims: Vec<Named<ByProfile<Range<usize>>>>,
    /// The elements (224x224) of an integer input that decides shapes, or their range
    #[arg(long, value_name = "NAME=VALUES|NAME=MIN:OPT:MAX")]
    values: Vec<Named<ByProfile<Range<Shape<i64>>>>>,
}

/// A value for each optimization profile, or one for all.
#[derive(Clone)]
pub struct ByProfile<T>(pub Vec<T>);

impl<T: FromStr<Err = String>> FromStr for ByProfile<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.split('/').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

fn of_profile<T: Clone>(
    options: &[Named<ByProfile<T>>],
    number: usize,
    count: usize,
) -> Result<Vec<Named<T>>> {
    let pick = |Named { name, value: ByProfile(all) }: &Named<ByProfile<T>>| {
        ensure!(
            all.len() == 1 || all.len() == count,
            "`{name}` has ranges for {} profiles, and another option for {count}",
            all.len()
        );
        Ok(Named { name: name.clone(), value: all[number % all.len()].clone() })
    };
    options.iter().map(pick).collect()
}

impl ShapeArgs {
    /// One for each optimization profile, so at least one.
    pub fn options(&self) -> Result<Vec<ShapeOptions>> {
        let counts = (self.shapes.iter().map(|option| option.value.0.len()))
            .chain(self.dims.iter().map(|option| option.value.0.len()))
            .chain(self.values.iter().map(|option| option.value.0.len()));
        let count = counts.max().unwrap_or(1);
        let options = |number| {
            Ok(ShapeOptions {
                shapes: of_profile(&self.shapes, number, count)?,
                dims: of_profile(&self.dims, number, count)?,
                values: of_profile(&self.values, number, count)?,
            })
        };
        (0..count).map(options).collect()
    }
}

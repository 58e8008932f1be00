//! Calibration samples, from their files. Only one file is in memory at a time, so each pass over the
//! samples reads them again.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use trtforge_formats::{Assigned, Direction, SamplePlaces, TensorSet, sample_files};
use trtforge_graph::{Model, SourceFile};
use trtforge_tensor::Tensor;

use crate::error::bad_inputs;
use crate::{Error, Notice, Observer, Profile, Result};

pub(crate) struct SampleFiles {
    inputs: Vec<Wanted>,
    sources: Vec<SourceFile>,
    /// The place that was read last. An archive is slow to read, and may hold many samples.
    last: Mutex<Option<(Arc<Path>, Vec<Tensor>)>>,
}

/// What the model takes for one input.
struct Wanted {
    name: String,
    rank: usize,
    /// Its first dimension, if the model fixes that.
    batch: Option<usize>,
}

/// Where a sample lies in the arrays at its place.
#[derive(Clone, Copy)]
enum Part {
    Whole,
    /// They have one more axis than the inputs.
    Stacked(usize),
    /// They are several of the model's fixed batches long.
    Joined(usize),
}

/// One tensor for each input.
#[derive(Clone)]
pub(crate) struct Sample {
    pub place: Arc<Path>,
    source: Source,
    /// Set if only these rows of a batch are the sample.
    pub rows: Option<Range<usize>>,
}

#[derive(Clone)]
enum Source {
    Files(Arc<SampleFiles>, Part),
    Memory(Vec<Tensor>),
}

fn rows_of(tensor: &Tensor, rows: Range<usize>) -> Tensor {
    let (bits, mut shape) = (
        tensor.shape()[1..].iter().product::<usize>() * tensor.dtype().bits(),
        tensor.shape().to_vec(),
    );
    shape[0] = rows.len();
    if !bits.is_multiple_of(8) {
        let codes = tensor.codes().skip(rows.start * bits / tensor.dtype().bits());
        return Tensor::from_codes(tensor.dtype(), &shape, codes.take(shape.iter().product()));
    }
    tensor.rows(rows.clone())
}

impl SampleFiles {
    /// Finds the samples at a place, and shows each to `visit`. `engine` has the model's inputs.
    pub fn scan(
        place: &Path,
        (model, engine): (&Model, &Profile),
        observer: &dyn Observer,
        mut visit: impl FnMut(Sample, Vec<Tensor>) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let wanted = |(input, &id): (&crate::Input, _)| {
            let declared: Option<&trtforge_graph::DeclaredType> = model[id].declared.as_ref();
            let batch = declared.and_then(|ty| ty.shape.as_ref()?.first()?.fixed());
            Wanted { name: input.name.clone(), rank: input.dims.len(), batch }
        };
        let files = Arc::new(Self {
            inputs: engine.inputs.iter().zip(&model.graph.inputs).map(wanted).collect(),
            sources: sample_files(place)
                .iter()
                .map(|file: &PathBuf| SourceFile::at(file))
                .collect(),
            last: Mutex::default(),
        });
        let SamplePlaces { each, unused } = SamplePlaces::find(place, &engine.names())?;
        let mut unused =
            (!unused.is_empty()).then(|| Notice::UnusedTensors(place.to_owned(), unused));
        for place in each {
            let (tensors, others) = files.read(&place)?;
            // Every sample may hold labels, so only the first that has other tensors is named.
            unused = unused
                .or((!others.is_empty()).then(|| Notice::UnusedTensors(place.clone(), others)));
            let place: Arc<Path> = place.into();
            for part in files.parts(&tensors) {
                let source = Source::Files(files.clone(), part);
                visit(
                    Sample { place: place.clone(), source, rows: None },
                    files.cut(&tensors, part)?,
                )?;
            }
            *files.last.lock().unwrap_or_else(PoisonError::into_inner) = Some((place, tensors));
        }
        unused.inspect(|notice| observer.notice(notice));
        Ok(files)
    }

    /// Call it after the last use of a sample, and before keeping anything that was measured on them.
    pub fn check_unchanged(&self) -> Result<()> {
        match self.sources.iter().find(|file| file.inode().is_some() && !file.is_unchanged()) {
            Some(file) => bad_inputs!(
                "{} changed while it was in use; try again once it is complete",
                file.path.display()
            ),
            None => Ok(()),
        }
    }

    /// Also returns the names of the tensors that the model does not take.
    fn read(&self, place: &Path) -> Result<(Vec<Tensor>, Vec<String>)> {
        *self.last.lock().unwrap_or_else(PoisonError::into_inner) = None;
        let names: Vec<_> = self.inputs.iter().map(|input| &*input.name).collect();
        let Assigned { tensors, unused } =
            TensorSet::read(place, Direction::Input)?.assign(&names, names.len())?;
        Ok((tensors.into_iter().flatten().collect(), unused))
    }

    fn tensors_at(&self, place: &Arc<Path>) -> Result<Vec<Tensor>> {
        let last = || self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, tensors)) = last().as_ref().filter(|(known, _)| known == place) {
            return Ok(tensors.clone());
        }
        let (tensors, _) = self.read(place)?;
        *last() = Some((place.clone(), tensors.clone()));
        Ok(tensors)
    }

    fn parts(&self, tensors: &[Tensor]) -> Vec<Part> {
        let agreed = |count_of: fn(&Wanted, &Tensor) -> Option<usize>| {
            let counts =
                self.inputs.iter().zip(tensors).map(|(input, tensor)| count_of(input, tensor));
            counts.reduce(|a, b| a.filter(|_| a == b)).flatten().filter(|&count| count > 0)
        };
        let stacked =
            agreed(|input, tensor| (tensor.rank() == input.rank + 1).then(|| tensor.shape()[0]));
        let joined = agreed(|input, tensor| {
            let (rows, batch) = (*tensor.shape().first()?, input.batch.filter(|&batch| batch > 0)?);
            (tensor.rank() == input.rank && rows > batch).then(|| rows.div_ceil(batch))
        });
        match (stacked, joined) {
            (Some(count), _) => (0..count).map(Part::Stacked).collect(),
            (_, Some(count)) => (0..count).map(Part::Joined).collect(),
            _ => vec![Part::Whole],
        }
    }

    fn cut(&self, tensors: &[Tensor], part: Part) -> Result<Vec<Tensor>> {
        let cut = |(input, tensor): (&Wanted, &Tensor)| {
            let rows = tensor.shape().first().copied().unwrap_or(0);
            match part {
                Part::Whole => Some(tensor.clone()),
                Part::Stacked(index) => (index < rows)
                    .then(|| rows_of(tensor, index..index + 1).reshaped(&tensor.shape()[1..])),
                // A last batch that would be short reaches back into the one before.
                Part::Joined(index) => {
                    let end = rows.min((index + 1) * input.batch?);
                    Some(rows_of(tensor, end.checked_sub(input.batch?)?..end))
                }
            }
        };
        self.inputs.iter().zip(tensors).map(cut).collect::<Option<_>>().ok_or_else(has_shrunk)
    }
}

fn has_shrunk() -> Error {
    Error::Inputs("the samples changed while they were in use".into())
}

impl Sample {
    pub fn generated(inputs: Vec<Tensor>) -> Self {
        Self {
            place: Path::new("generated inputs").into(),
            source: Source::Memory(inputs),
            rows: None,
        }
    }

    /// In the types that its files have.
    pub fn read(&self) -> Result<Vec<Tensor>> {
        let tensors = match &self.source {
            Source::Files(files, part) => files.cut(&files.tensors_at(&self.place)?, *part)?,
            Source::Memory(tensors) => tensors.clone(),
        };
        let Some(rows) = &self.rows else { return Ok(tensors) };
        let cut = |tensor: &Tensor| {
            (*tensor.shape().first()? >= rows.end).then(|| rows_of(tensor, rows.clone()))
        };
        tensors.iter().map(cut).collect::<Option<_>>().ok_or_else(has_shrunk)
    }

    /// The same sample, which no longer needs its files.
    pub fn in_memory(&self) -> Result<Self> {
        let source = Source::Memory(self.read()?.iter().map(Tensor::copied).collect());
        Ok(Self {
            place: self.place.clone(),
            source,
            rows: self.rows.as_ref().map(|rows| 0..rows.len()),
        })
    }

    /// At most this many of its rows, if it has rows.
    pub fn first_rows(&self, count: usize) -> Self {
        let rows =
            self.rows.as_ref().map(|rows| rows.start..rows.end.min(rows.start + count.max(1)));
        Self { rows, ..self.clone() }
    }

    /// Names the sample in an error that it causes.
    pub fn blame<T>(&self, result: Result<T>) -> Result<T> {
        let place = self.place.display();
        result.map_err(|error| match error {
            Error::Inputs(problem) => Error::Inputs(format!("{place}: {problem}")),
            Error::Evaluation(failure) => {
                Error::Inputs(format!("{place}: the network fails at {failure}"))
            }
            other => other,
        })
    }
}

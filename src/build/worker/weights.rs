//! Hands a network's weights to the builder's process as files that it maps.
//!
//! A weight that is still the model's own stays in the model's file. Each other one is made from its
//! recipe, written to one unnamed file, and freed. So neither process holds a copy of them all.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use rayon::prelude::*;
use trtforge_formats::{MappedFile, file_behind};
use trtforge_tensor::{DType, Tensor, with_threads};

use super::memory_file;
use super::protocol::WeightPlace;
use crate::Observer;

/// A model can have a file for each weight, and a process only so many descriptors.
const MOST_INHERITED_FILES: usize = 256;
/// More than this goes to a disk, whose pages the system can take back when memory is short.
const MOST_BYTES_IN_MEMORY: usize = 64 << 20;
const ALIGNMENT: usize = 64;
/// How many weights are made between two questions whether to cancel.
const BATCH: usize = 16;

pub(super) struct WeightFiles {
    /// For the builder's process to inherit.
    pub files: Vec<File>,
    /// One for each weight.
    pub places: Vec<WeightPlace>,
}

impl WeightFiles {
    /// `folder` is the output's, which may take the weights that recipes make. No other folder gets any.
    pub fn of<'w>(
        weights: impl Iterator<Item = &'w Tensor>,
        folder: Option<&Path>,
        observer: &dyn Observer,
    ) -> io::Result<Self> {
        let _span = tracing::debug_span!("make weights").entered();
        let mut files: HashMap<MappedFile, Option<File>> = HashMap::new();
        let mut in_model = |tensor: &Tensor| {
            let has_room = files.len() < MOST_INHERITED_FILES;
            let (mapped, offset) = file_behind(tensor.stored_bytes()?)?;
            let file = files
                .entry(mapped)
                .or_insert_with_key(|mapped| has_room.then(|| mapped.reopen())?);
            Some((file.as_ref()?.as_raw_fd(), offset))
        };
        let (mut offsets, mut made, mut size) = (HashMap::new(), Vec::new(), 0);
        let mut offset_of = |tensor| {
            *offsets.entry(tensor).or_insert_with(|| {
                made.push((tensor, size));
                size += Tensor::size(tensor).next_multiple_of(ALIGNMENT);
                made[made.len() - 1].1
            })
        };
        let places: Vec<_> = weights
            .map(|tensor| {
                (!tensor.is_placeholder())
                    .then(|| in_model(tensor).ok_or_else(|| offset_of(tensor)))
            })
            .collect();
        let filled = |file: File| {
            file.set_len(size as u64)?;
            for batch in made.chunks(BATCH).take_while(|_| !observer.is_cancelled()) {
                let write = |&(tensor, offset): &(&Tensor, usize)| {
                    file.write_all_at(tensor.made().bytes(), offset as u64)
                };
                with_threads(|| batch.par_iter().try_for_each(write))?;
            }
            Ok(file)
        };
        // A full disk must not fail a build that memory has room for.
        let folder = folder.filter(|_| size > MOST_BYTES_IN_MEMORY);
        let on_disk = folder.and_then(|folder| tempfile::tempfile_in(folder).and_then(filled).ok());
        let file = on_disk.map_or_else(|| memory_file().and_then(filled), Ok)?;
        let places = places
            .into_iter()
            .map(|place| Some(place?.unwrap_or_else(|offset| (file.as_raw_fd(), offset))));
        Ok(Self {
            places: places.collect(),
            files: files.into_values().flatten().chain([file]).collect(),
        })
    }
}

/// Each weight of these types and shapes, and each file that holds some.
pub(super) fn map_weights(
    types: &[(DType, Vec<usize>)],
    places: &[WeightPlace],
    map: impl Fn(RawFd) -> io::Result<Bytes>,
) -> io::Result<(Vec<Tensor>, Vec<Bytes>)> {
    let (mut maps, mut tensors) = (HashMap::<RawFd, Bytes>::new(), Vec::new());
    for ((dtype, shape), place) in types.iter().zip(places) {
        let size = Tensor::size_in_bytes(*dtype, shape).map_err(io::Error::other)?;
        let Some((file, offset)) = *place else {
            tensors.push(Tensor::placeholder(*dtype, shape));
            continue;
        };
        if let Entry::Vacant(entry) = maps.entry(file) {
            entry.insert(map(file)?);
        }
        let map = Some(&maps[&file]).filter(|map| offset + size <= map.len());
        let bytes = map.ok_or(io::ErrorKind::UnexpectedEof)?.slice(offset..offset + size);
        tensors.push(Tensor::from_bytes(*dtype, shape.clone(), bytes).map_err(io::Error::other)?);
    }
    Ok((tensors, maps.into_values().collect()))
}

/// The same weights in mapped files, for this process.
#[cfg(gpu)]
pub(crate) fn mapped_weights(
    weights: &[Tensor],
    folder: Option<&Path>,
    observer: &dyn Observer,
) -> io::Result<Vec<Tensor>> {
    let WeightFiles { files, places } = WeightFiles::of(weights.iter(), folder, observer)?;
    let types =
        Vec::from_iter(weights.iter().map(|weight| (weight.dtype(), weight.shape().to_vec())));
    let file = |descriptor| {
        files.iter().find(|file| file.as_raw_fd() == descriptor).expect("it is among them")
    };
    Ok(map_weights(&types, &places, |descriptor| {
        trtforge_formats::map_private_file(file(descriptor))
    })?
    .0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_weight_is_made_once_at_its_place_even_if_the_disk_cannot_take_it() {
        let counted = Tensor::vector((0..MOST_BYTES_IN_MEMORY as i32 / 4).collect());
        let large = Tensor::from_step(
            DType::Int32,
            counted.shape(),
            "Copy".into(),
            vec![counted.clone()],
            |x| x[0].clone(),
        );
        let small = Tensor::vector(vec![7u8; 3]);
        for (folder, is_in_memory) in
            [(std::env::temp_dir(), false), ("/no/such/folder".into(), true)]
        {
            let WeightFiles { files, places } =
                WeightFiles::of([&small, &large, &small].into_iter(), Some(&folder), &()).unwrap();
            let descriptor = files[0].as_raw_fd();
            let target = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap();
            assert_eq!(target.to_string_lossy().contains("memfd:"), is_in_memory);
            assert_eq!(places, [0, ALIGNMENT, 0].map(|offset| Some((descriptor, offset))));
            let bytes = trtforge_formats::map_private_file(&files[0]).unwrap();
            assert!(bytes.starts_with(&[7; 3]) && bytes[ALIGNMENT..] == counted.bytes()[..]);
        }
    }
}

//! Hands a network's weights to the builder's process as files that it maps.
//!
//! A weight that is still the model's own stays in the model's file. Each other one is made from its
//! recipe, written to one unnamed file, and freed. So neither process holds a copy of them all.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;
use trtforge_formats::{MappedFile, file_behind};
use trtforge_layers::Network;
use trtforge_tensor::{Tensor, with_threads};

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
    /// One for each of [`Network::weights`].
    pub places: Vec<WeightPlace>,
}

impl WeightFiles {
    /// `folder` is the output's, which may take the weights that recipes make. No other folder gets any.
    pub fn of(
        network: &Network,
        folder: Option<&Path>,
        observer: &dyn Observer,
    ) -> io::Result<Self> {
        let _span = tracing::debug_span!("make weights").entered();
        let mut files: HashMap<MappedFile, Option<File>> = HashMap::new();
        let mut in_model = |tensor: &Tensor| {
            let has_room = files.len() < MOST_INHERITED_FILES;
            let (mapped, offset) =
                tensor.deferred().is_none().then(|| file_behind(tensor.bytes()))??;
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
        let places: Vec<_> = network
            .weights()
            .map(|tensor| in_model(tensor).ok_or_else(|| offset_of(tensor)))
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
            .map(|place| place.unwrap_or_else(|offset| (file.as_raw_fd(), offset)));
        Ok(Self {
            places: places.collect(),
            files: files.into_values().flatten().chain([file]).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use trtforge_layers::{Layer, LayerKind};
    use trtforge_tensor::DType;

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
        let constant = |tensor: &Tensor| {
            let (inputs, outputs, source) = Default::default();
            Layer { kind: LayerKind::Constant(tensor.clone()), inputs, outputs, source }
        };
        let network =
            Network { layers: [&small, &large, &small].map(constant).into(), ..Network::default() };
        for (folder, is_in_memory) in
            [(std::env::temp_dir(), false), ("/no/such/folder".into(), true)]
        {
            let WeightFiles { files, places } =
                WeightFiles::of(&network, Some(&folder), &()).unwrap();
            let descriptor = files[0].as_raw_fd();
            let target = std::fs::read_link(format!("/proc/self/fd/{descriptor}")).unwrap();
            assert_eq!(target.to_string_lossy().contains("memfd:"), is_in_memory);
            assert_eq!(places, [0, ALIGNMENT, 0].map(|offset| (descriptor, offset)));
            let bytes = trtforge_formats::map_private_file(&files[0]).unwrap();
            assert!(bytes.starts_with(&[7; 3]) && bytes[ALIGNMENT..] == counted.bytes()[..]);
        }
    }
}

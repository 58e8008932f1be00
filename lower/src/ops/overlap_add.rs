//! Adds windows that lie at equal distances, as an inverse STFT does. That takes no scatter and no sort.

use trtforge_layers::ReduceOperation;
use trtforge_tensor::{Dim, Tensor};

use super::strided::Strided;
use crate::{Builder, Result, Span, Value};

/// Element `tap` of window `frame` is added to row `offset + frame · hop + tap` of `data`.
pub(crate) struct Windows {
    data: Value,
    offset: Dim,
    frames: Dim,
    hop: usize,
    /// It broadcasts to `[taps, frames, columns]`.
    taps: Value,
}

impl Builder {
    /// The matrix `data` plus each row of `updates` at its target. `None` unless the targets are such windows.
    pub fn add_windows(
        &self,
        data: &Value,
        targets: &Strided,
        updates: &Value,
    ) -> Result<Option<Value>> {
        let ((frames, hop), size) = match &targets.axes[..] {
            [frames] => (frames, Some(1)),
            [frames, (size, stride)] if *stride == 1 => (frames, size.fixed()),
            _ => return Ok(None),
        };
        let (Some(size), Some(hop @ 1..), false) =
            (size, hop.fixed(), data.is_padded() || updates.is_padded())
        else {
            return Ok(None);
        };
        let taps = match size {
            1 => self.unsqueeze(&self.before_broadcast(updates)?, &[0])?,
            _ => self.move_axis(
                &self.reshape_axes(updates, 0..1, &[frames.clone(), size.into()])?,
                1,
                0,
            )?,
        };
        let new = Windows {
            data: data.clone(),
            offset: targets.offset.clone(),
            frames: frames.clone(),
            hop: hop as usize,
            taps,
        };
        let windows = self.joined_with_earlier(new)?;
        let sum = self.add(&windows.data, self.overlapped(&windows)?)?;
        self.added_windows.borrow_mut().extend(sum.tensor_id().zip(Some(windows)));
        Ok(Some(sum))
    }

    /// PyTorch exports one scatter for each tap. Neighbouring ones make a longer window.
    fn joined_with_earlier(&self, new: Windows) -> Result<Windows> {
        let earlier =
            new.data.tensor_id().and_then(|id| self.added_windows.borrow_mut().remove(&id));
        let fits = |old: &Windows| {
            (&old.frames, old.hop) == (&new.frames, new.hop)
                && self.joins_nodes()
                && !self.is_in_region()
        };
        let Some(old) = earlier.filter(fits) else { return Ok(new) };
        let precedes = |a: &Windows, b: &Windows| &a.offset + &a.taps.shape[0] == b.offset;
        let Some([first, second]) =
            [[&old, &new], [&new, &old]].into_iter().find(|[a, b]| precedes(a, b))
        else {
            return Ok(new);
        };
        let [a, b] = [(first, second), (second, first)]
            .map(|(own, other)| self.expand(&own.taps, &other.taps.shape[1..]));
        let (a, b) = (a?, b?);
        let taps = match (a.constant(), b.constant()) {
            // As a recipe, this would be as deep as the window is long.
            (Some(x), Some(y)) => {
                let shape = [x.shape()[0] + y.shape()[0], x.shape()[1], x.shape()[2]];
                Tensor::from_storage(x.dtype(), &shape, [&x.bytes()[..], y.bytes()].concat()).into()
            }
            _ => self.concat(&[a, b], 0)?,
        };
        Ok(Windows { offset: first.offset.clone(), taps, data: old.data.clone(), ..new })
    }

    /// The sum of the windows, with the shape of their data.
    fn overlapped(&self, Windows { data, offset, frames, hop, taps }: &Windows) -> Result<Value> {
        let ([rows, columns], size) = (data.dims()?, &taps.shape[0]);
        let (parts, hop) = (size.ceil_div(*hop), Dim::from(*hop));
        let whole = self.pad_axis(taps, 0, (0.into(), &parts * &hop - size), 0)?;
        let split =
            self.move_axis(&self.reshape_axes(&whole, 0..1, &[parts.clone(), hop.clone()])?, 1, 2)?;
        let mut sum = self.expand(&split, &[frames.clone(), hop.clone(), columns])?;
        let length = frames + &parts - 1;
        if parts != 1 {
            // Read with rows that are one shorter, each part starts one frame after the one before.
            let flat =
                self.merge_axes(&self.pad_axis(&sum, 1, (0.into(), parts.clone()), 0)?, 0..2)?;
            let cut = self.slice(&flat, 0, Span::new(0, &parts * &length))?;
            sum = self.reduce(
                ReduceOperation::Sum,
                &self.reshape_axes(&cut, 0..1, &[parts, length.clone()])?,
                &[0],
                true,
            )?;
        }
        self.pad_axis(
            &self.merge_axes(&sum, 0..3)?,
            0,
            (offset.clone(), rows - offset - length * hop),
            0,
        )
    }
}

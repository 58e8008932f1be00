//! The Slice layer, which also pads and broadcasts.
//!
//! ONNX's Slice clamps its ends, so the parser cannot tell its result's dimensions unless they are
//! constants. Any other axis is gathered, which gives exactly the layer's dimension.

use trtforge_graph::ValueId;
use trtforge_layers::{Layer, SampleMode, Slice};
use trtforge_tensor::{DType, Dim};

use crate::writer::{Writer, operand, optional};

/// What happens along one axis.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Keep,
    Expand,
    /// Pads, and then takes ONNX's start, end and step, unless that is the whole axis.
    Cut {
        padding: [i64; 2],
        range: Option<[i64; 3]>,
    },
    Gather,
}

fn step_of(
    from: &Dim,
    to: &Dim,
    start: Option<i64>,
    stride: Option<i64>,
    outside: SampleMode,
) -> Option<Step> {
    let start = start?;
    if start == 0 && *from == 1 && (outside != SampleMode::Fill || stride == Some(0)) {
        return Some(if *to == 1 { Step::Keep } else { Step::Expand });
    }
    let stride = stride.filter(|&stride| stride != 0)?;
    let (padding, range) = if stride == 1 {
        let excess = (to + start - from).fixed()?;
        let range = (start > 0 || excess < 0).then_some([
            start.max(0),
            if excess < 0 { excess } else { i64::MAX },
            1,
        ]);
        ([start.checked_neg()?.max(0), excess.max(0)], range)
    } else {
        let (length, count) = (from.fixed()?, to.fixed().filter(|&count| count > 0)?);
        let last = start.checked_add(stride.checked_mul(count - 1)?)?;
        [start, last].iter().all(|index| (0..length).contains(index)).then_some(())?;
        ([0, 0], Some([start, if stride > 0 { last + 1 } else { last - 1 - length }, stride]))
    };
    // A far shift would pad much more than it keeps.
    if range.is_some() && !to.is_at_least(padding[0].max(padding[1])) {
        return None;
    }
    // ONNX Runtime reflects and wraps only once.
    let fits = |pad: &i64| {
        *pad == 0
            || outside == SampleMode::Fill
            || (outside != SampleMode::StrictBounds && from.is_at_least(pad + 1))
    };
    padding.iter().all(fits).then_some(if (padding, range) == ([0, 0], None) {
        Step::Keep
    } else {
        Step::Cut { padding, range }
    })
}

impl Writer<'_> {
    pub(super) fn slice(&mut self, layer: &Layer, slice: &Slice) -> ValueId {
        let (from, to) = (&self.input_type(layer, 0).shape, &self.result_type(layer).shape);
        let [starts, strides] =
            [(&slice.start, 1), (&slice.stride, 3)].map(|(parameter, index)| match parameter {
                Some(numbers) => numbers.iter().copied().map(Some).collect(),
                None => self.facts.elements(operand(layer, index)),
            });
        let step = |axis: usize| {
            step_of(&from[axis], &to[axis], starts[axis], strides[axis], slice.outside)
                .unwrap_or(Step::Gather)
        };
        let (steps, whole): (Vec<_>, _) =
            ((0..from.len()).map(step).collect(), self.input(layer, 0));
        let mut x = self.padded(layer, whole, &steps, slice.outside);

        let cut = |(axis, step): (usize, &Step)| match *step {
            Step::Cut { range: Some([start, end, stride]), .. } => {
                Some([start, end, axis as i64, stride])
            }
            _ => None,
        };
        let cuts: Vec<_> = steps.iter().enumerate().filter_map(cut).collect();
        if !cuts.is_empty() {
            let [starts, ends, axes, strides] =
                [0, 1, 2, 3].map(|field| self.integers(cuts.iter().map(|cut| cut[field])));
            x = self.node("Slice", &[x, starts, ends, axes, strides]);
        }
        for axis in (0..from.len()).filter(|&axis| steps[axis] == Step::Gather) {
            let count = self.element_of(
                layer,
                2,
                axis,
                to[axis].fixed().or(slice.size.as_ref().map(|size| size[axis])),
            );
            let mut indices = self.positions(count);
            for (operator, input, known, neutral) in
                [("Mul", 3, strides[axis], 1), ("Add", 1, starts[axis], 0)]
            {
                if known != Some(neutral) {
                    let number = self.element_of(layer, input, axis, known);
                    indices = self.node(operator, &[indices, number]);
                }
            }
            let length = self.length(whole, axis, &from[axis]);
            let indices = self.inside(indices, length, slice.outside);
            x = self.gather(x, indices, axis);
        }
        if steps.contains(&Step::Expand) {
            let size = Dim::all_fixed(to)
                .map(|size| self.integers(size))
                .unwrap_or_else(|| self.input_as_int64(layer, 2));
            x = self.node("Expand", &[x, size]);
        }
        x
    }

    /// An axis that is gathered with a fill value gets one such element at its end.
    fn padded(
        &mut self,
        layer: &Layer,
        x: ValueId,
        steps: &[Step],
        outside: SampleMode,
    ) -> ValueId {
        let padding = |step: &Step| match *step {
            Step::Cut { padding, .. } => padding,
            Step::Gather if outside == SampleMode::Fill => [0, 1],
            _ => [0, 0],
        };
        let pads: Vec<_> =
            (0..2).flat_map(|side| steps.iter().map(move |step| padding(step)[side])).collect();
        if pads.iter().all(|&pad| pad == 0) {
            return x;
        }
        let mode = match outside {
            SampleMode::Wrap => "wrap",
            SampleMode::Clamp => "edge",
            SampleMode::Reflect => "reflect",
            SampleMode::Fill | SampleMode::StrictBounds => "constant",
        };
        let (pads, fill) =
            (self.integers(pads), optional(layer, 4).map(|_| self.input_as(layer, 4, &[])));
        let operands: Vec<_> = [x].into_iter().chain(fill).collect();
        self.on_numbers(self.result_type(layer).dtype, &operands, |writer, x| {
            writer.node_with("Pad", &[&[x[0], pads], &x[1..]].concat(), vec![("mode", mode.into())])
        })
    }

    /// Maps indices that may be out of bounds into an axis of this length.
    fn inside(&mut self, indices: ValueId, length: ValueId, outside: SampleMode) -> ValueId {
        let last = self.with_number("Sub", length, DType::Int64, 1.0);
        let modulo = |writer: &mut Self, period: ValueId| {
            let period = writer.with_number("Max", period, DType::Int64, 1.0);
            let turns = writer.floor_div(indices, period, DType::Int64);
            let whole_turns = writer.node("Mul", &[turns, period]);
            writer.node("Sub", &[indices, whole_turns])
        };
        match outside {
            SampleMode::StrictBounds => indices,
            SampleMode::Wrap => modulo(self, length),
            SampleMode::Clamp => {
                let indices = self.node("Min", &[indices, last]);
                self.with_number("Max", indices, DType::Int64, 0.0)
            }
            SampleMode::Fill => {
                let (is_before, clamped) = (
                    self.with_number("Less", indices, DType::Int64, 0.0),
                    self.node("Min", &[indices, length]),
                );
                self.node("Where", &[is_before, length, clamped])
            }
            SampleMode::Reflect => {
                let period = self.node("Add", &[last, last]);
                let phase = modulo(self, period);
                let mirrored = self.node("Sub", &[period, phase]);
                self.node("Min", &[phase, mirrored])
            }
        }
    }
}

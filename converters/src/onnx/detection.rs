//! NonMaxSuppression.

use super::filter::true_positions;
use super::rows_read::rows_read;
use crate::common::standard::Standard;
use crate::common::suppression::{Candidates, GONE, Overlap, corners_of_centred};
use crate::prelude::*;

fn suppression(op: &Op, b: &Builder) -> Result<Value> {
    let (s, boxes, scores) =
        (&Standard { op, b }, to_float32(b, &op.input(0)?)?, to_float32(b, &op.input(1)?)?);
    let ([batch, classes, count], [images, box_count, corners]) = (scores.dims()?, boxes.dims()?);
    require!(
        !(images.differs_from(&batch) || box_count.differs_from(&count) || corners.differs_from(4)),
        "the boxes {boxes} do not fit the scores {scores}"
    );
    let boxes = b.reshape(&boxes, &[batch.clone(), count.clone(), 4.into()])?;
    let scalar = |index| {
        op.optional_input(index).filter(|x| x.volume() != 0).map(|x| b.reshape(&x, &[])).transpose()
    };
    let mut limit =
        scalar(2)?.map_or(Ok(0.into()), |limit| b.element(&limit))?.clamp(0, b.capacity(&count));
    // PyTorch exports no limit, and then slices the result.
    if let Some(rows) = rows_read(op).filter(|_| b.joins_nodes()) {
        limit = limit.min(rows);
    }
    let scores = match scalar(4)? {
        Some(least) => b.select(&b.greater(&scores, least)?, &scores, GONE)?,
        None => b.select(&b.greater(&scores, f32::MIN)?, &scores, f32::MIN)?,
    };
    let boxes = if op.attribute_or("center_point_box", false)? {
        corners_of_centred(s, &boxes)?
    } else {
        boxes
    };
    let overlap = Overlap::above(scalar(3)?.unwrap_or(Value::number(DType::Float32, 0.0)));
    let steps = b.capacity(&limit);
    if steps == 0 {
        return b.full(&[0.into(), 3.into()], DType::Int64, 0);
    }
    let [scores, positions] =
        Candidates { boxes, scores, classes: None }.suppress(s, &overlap, &steps)?;

    let place = |axis: usize| b.positions(scores.shape(), axis, DType::Int64);
    let is_found = b.flatten(&b.and(b.greater(&scores, GONE)?, b.less(place(2)?, limit)?)?)?;
    let column = |x: Value| b.flatten(&b.expand(&x, scores.shape())?);
    let triples = b.stack(&[column(place(0)?)?, column(place(1)?)?, column(positions)?], 1)?;
    if batch != 1 || classes != 1 {
        return b.gather(&triples, &true_positions(b, &is_found)?, 0);
    }
    let found = b.data_length(&b.count_true(&is_found)?, &steps)?;
    b.slice(&triples, 0, Span::new(0, found))
}

pub fn table() -> Vec<Converter> {
    vec![row("NonMaxSuppression", 10.., suppression)]
}

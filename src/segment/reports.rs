//! What `check` and `build` say of a network.

use std::cmp::Reverse;

use trtforge_passes::precision::{Reason, Report};

use super::Segment;
use crate::reports::{
    Assumption, Float32Group, MatmulFlops, NetworkReport, NodeCost, PortReport, PrecisionReport,
    StaticCost, WaitReport,
};

const HEAVIEST: usize = 5;

impl WaitReport {
    pub(crate) fn new(segment: &Segment) -> Self {
        let inputs = &segment.profiles.span.inputs;
        let waits = segment.network.waits(|index| !inputs[index].values.is_empty());
        let [dimensions, mut conditions] = [waits.dimensions, waits.conditions]
            .map(|nodes| nodes.iter().map(ToString::to_string).collect::<Vec<_>>());
        conditions.dedup();
        Self { dimensions, conditions }
    }
}

impl NetworkReport {
    pub(crate) fn new(segment: &Segment) -> Self {
        let (network, (cost, mut nodes)) = (&segment.network, segment.static_costs());
        nodes.retain(|(_, cost)| *cost != StaticCost::default());
        nodes.sort_by_key(|(_, cost)| Reverse(cost.flops));
        let mut rest = nodes.split_off(HEAVIEST.min(nodes.len()));
        rest.retain(|(_, cost)| cost.weight_bytes > 0);
        rest.sort_by_key(|(_, cost)| Reverse(cost.weight_bytes));
        nodes.extend(rest.into_iter().take(HEAVIEST));
        Self {
            layers: network.layers.len(),
            cost,
            flops_are_complete: segment.knows_all_flops(),
            waits: WaitReport::new(segment),
            heaviest: nodes
                .into_iter()
                .map(|(node, cost)| NodeCost { node: node.into(), cost })
                .collect(),
            inputs: PortReport::list(network, &network.inputs),
            outputs: PortReport::list(network, &network.outputs),
        }
    }
}

impl PrecisionReport {
    pub(crate) fn new(report: &Report, segments: &[Segment]) -> Self {
        let add = |sum: MatmulFlops, next: MatmulFlops| MatmulFlops {
            in_16_bits: sum.in_16_bits.saturating_add(next.in_16_bits),
            all: sum.all.saturating_add(next.all),
            is_complete: sum.is_complete && next.is_complete,
        };
        let matmul_flops =
            segments.iter().map(Segment::matmul_flops).reduce(add).filter(|flops| flops.all > 0);
        let float32 = report.float32.iter().map(|(reason, nodes)| Float32Group {
            reason: reason.to_string(),
            nodes: nodes.iter().map(ToString::to_string).collect(),
        });
        let assumptions = report.assumptions().into_iter().map(|(assumption, names)| Assumption {
            assumption,
            names: names.into_iter().map(String::from).collect(),
        });
        Self {
            float32: float32.collect(),
            assumptions: assumptions.collect(),
            matmul_flops,
            may_gain_from_calibration: report.float32.contains_key(&Reason::OutOfRange)
                && matmul_flops.is_some_and(|flops| flops.percent_in_16_bits() < 90),
            ..Self::default()
        }
    }
}

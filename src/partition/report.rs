//! Sums up what runs where.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Cause, Departure, NodeReport, Partition, Place, segment_name};
use crate::Remedy;
use crate::reports::{OutsideGroup, PartitionReport, PortReport, SegmentReport, WaitReport};

impl PartitionReport {
    /// `None` for a whole model, whose nodes have not been placed one by one.
    pub(crate) fn new(partition: &Partition) -> Option<Self> {
        let each_node = partition.nodes.clone()?;
        let segments =
            partition.segments.iter().enumerate().map(|(number, segment)| SegmentReport {
                name: segment_name(number),
                nodes: Vec::new(),
                flops: 0,
                flops_are_complete: segment.knows_all_flops(),
                waits: WaitReport::new(segment),
                inputs: PortReport::list(&segment.network, &segment.network.inputs),
                outputs: PortReport::list(&segment.network, &segment.network.outputs),
            });
        let mut report = Self { segments: segments.collect(), ..Self::default() };
        let mut groups: BTreeMap<&Departure, Vec<&NodeReport>> = BTreeMap::new();
        for node in &each_node {
            let add_flops = |total: &mut u64| *total = total.saturating_add(node.cost.flops);
            match &node.place {
                Place::Resolved => continue,
                Place::Segment(number) => {
                    report.segments[*number].nodes.push(node.name.clone());
                    add_flops(&mut report.segments[*number].flops);
                    report.nodes_on_tensorrt += 1;
                    add_flops(&mut report.flops_on_tensorrt);
                }
                Place::OnnxRuntime(departure) => groups.entry(departure).or_default().push(node),
            }
            report.nodes += 1;
            report.nodes_of_unknown_cost += usize::from(!node.is_cost_known);
            add_flops(&mut report.flops);
        }
        let is_affected = groups.keys().any(|departure| departure.cause == Cause::Tied);
        report.inference_failure = partition.inference_failure.clone().filter(|_| is_affected);
        report.outside = groups
            .into_iter()
            .map(|(departure, nodes)| OutsideGroup::new(departure, &nodes))
            .collect();
        report.outside.sort_by_key(|group| (group.departure.cause, Reverse(group.nodes.len())));
        if report
            .outside
            .iter()
            .any(|group| group.departure.remedies.contains(&Remedy::DimensionRange))
        {
            report.unbounded_dims.clone_from(&partition.unbounded_dims);
        }
        Some(Self { each_node, ..report })
    }
}

impl OutsideGroup {
    fn new(departure: &Departure, nodes: &[&NodeReport]) -> Self {
        let mut by_operator: BTreeMap<_, Vec<_>> = BTreeMap::new();
        nodes.iter().for_each(|node| {
            by_operator.entry(node.kind.to_string()).or_default().push(node.name.clone())
        });
        Self {
            departure: departure.clone(),
            ops: by_operator.keys().cloned().collect(),
            nodes: nodes.iter().map(|node| node.name.clone()).collect(),
            by_operator,
        }
    }
}

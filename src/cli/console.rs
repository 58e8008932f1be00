//! The observer that shows the driver's work on the terminal.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use trtforge_logger::Logger;
use trtforge_tensor::ShapeText;

use super::interrupt::Interrupt;
use super::terminal::{note, say};
use crate::verify::{Comparison, Difference};
use crate::{Notice, Observer, ProgressBars, StageCosts};

pub struct Console {
    pub logger: Arc<dyn Logger>,
    /// `None` if no cost is measured.
    pub costs: Option<StageCosts>,
    pub bars: ProgressBars,
    pub interrupt: Arc<Interrupt>,
    /// Set by a command that prints the totals itself.
    pub has_printed_costs: AtomicBool,
    /// The first failure to write a result, which an observer cannot return.
    pub write_error: Mutex<Option<anyhow::Error>>,
}

impl Console {
    /// Prints the costs, and fails if a result could not be printed.
    pub fn finish(&self) -> anyhow::Result<()> {
        self.costs.iter().flat_map(StageCosts::problems).for_each(|problem| self.notice(&problem));
        let unprinted =
            self.costs.iter().filter(|_| !self.has_printed_costs.load(Ordering::Relaxed));
        for (stage, costs) in unprinted.flat_map(StageCosts::totals) {
            note(format_args!("cost of {stage}: {}", crate::reports::units::costs(&costs)));
        }
        self.write_error.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }
}

fn comparison_lines(Comparison { inputs, outputs, skipped }: &Comparison) -> Vec<String> {
    let shapes: String =
        inputs.iter().map(|(name, shape)| format!(" {name}{}", ShapeText(shape))).collect();
    let heading = match skipped {
        Some(reason) => format!("Skipped:{shapes}, since {reason}"),
        None => format!("Inputs:{shapes}"),
    };
    let line = |(name, difference): &(String, Difference)| {
        let verdict = match difference {
            Difference::Nothing(_) => "unproven",
            _ if difference.is_tolerated() => "ok",
            _ => "MISMATCH",
        };
        format!("  {verdict:8}  {name}: {difference}")
    };
    [heading].into_iter().chain(outputs.iter().map(line)).collect()
}

impl Observer for Console {
    fn notice(&self, notice: &Notice) {
        note(format_args!("note: {notice}"));
    }

    fn logger(&self) -> Arc<dyn Logger> {
        self.logger.clone()
    }

    fn costs(&self) -> Option<&StageCosts> {
        self.costs.as_ref()
    }

    fn progress(&self, progress: crate::Progress) {
        self.interrupt.follow(progress);
        self.bars.show(progress);
    }

    fn is_cancelled(&self) -> bool {
        self.interrupt.has_come()
    }

    fn compared(&self, comparison: &Comparison) {
        if let Err(error) = comparison_lines(comparison).iter().try_for_each(say) {
            self.write_error.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        }
    }
}

//! A run with state, on tensors that stay on the GPU.

#![expect(unsafe_code)]

use trtforge_cuda::ForeignStream;
use trtforge_tensor::{DType, Tensor};
use trtforge_tensorrt::{Allocate, Operand};

use super::{Segments, Session, greedy};
use crate::Result;
use crate::error::bad_inputs;

impl Session {
    /// # Safety
    /// As for [`Session::run_into`].
    pub(super) unsafe fn step_into(
        &mut self,
        operands: Vec<Operand>,
        stream: ForeignStream,
        allocate: Allocate,
    ) -> Result<()> {
        let memory = self.memory.as_ref().expect("the session has state");
        let (mut inputs, mut on_device) = (Vec::new(), Vec::new());
        for (operand, name) in operands.into_iter().zip(memory.given.span.names()) {
            let is_counted = memory.state.context.iter().any(|context| {
                let axes = context.token_axes.iter().chain(&context.padded_axes);
                axes.map(|(input, _)| input).chain(&context.starts).any(|input| input == name)
            });
            inputs.push(match &operand {
                Operand::Host(tensor) => tensor.clone(),
                _ if is_counted => bad_inputs!(
                    "input `{name}` is cut and padded to the context, so it must be on the host"
                ),
                Operand::Device { dtype, shape, .. } => {
                    on_device.push((name.to_owned(), operand.clone()));
                    Tensor::deferred_zeros(*dtype, shape)
                }
            });
        }
        // The caller's outputs come first, and the others after them.
        let is_shown: Vec<_> = self.outputs.iter().map(|(name, _)| self.shows(name)).collect();
        let mut order: Vec<_> = (0..is_shown.len()).collect();
        order.sort_by_key(|&at| !is_shown[at]);
        let allocate = &mut |index: usize, dtype: DType, shape: &[usize]| {
            allocate(order.iter().position(|&at| at == index).unwrap_or(index), dtype, shape)
        };
        let run = &mut |session: &mut Self, inputs: &[Tensor]| {
            let operand = |(name, tensor): (&str, &Tensor)| {
                let given = on_device.iter().find(|(other, _)| other == name);
                given.map_or_else(|| Operand::Host(tensor.clone()), |(_, operand)| operand.clone())
            };
            let operands =
                session.profiles.span.names().into_iter().zip(inputs).map(operand).collect();
            let Segments::Loaded(engines) = &mut session.segments else {
                unreachable!("it is an engine")
            };
            // SAFETY: the caller vouches for the operands.
            unsafe { engines.run_into(operands, stream, allocate) }
        };
        self.step(&inputs, &greedy(), run).map(drop)
    }
}

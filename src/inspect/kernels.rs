//! Tells from TensorRT's names what each step of an engine does, and which steps cost speed.

use trtforge_tensorrt::{ListedStep, ListedTensor};

use crate::DType;
use crate::reports::{Finding, FindingKind, Kernel, KernelKind, KernelTensor, ReportedDim};

/// The layer types that launch nothing: work on shapes, events between streams, and jumps.
const ON_THE_HOST: [&str; 8] =
    ["shape_call", "NoOp", "signal", "wait", "cjmp", "jmp", "TrainStation", "Constant"];
/// A generated kernel's name lists its operations, each by its first four letters.
const MOVEMENTS: [&str; 8] = ["Cast", "Conc", "Move", "Repl", "Resh", "Slic", "Spli", "Tran"];
/// The expansion of less costs no more than any other launch.
const FEWEST_EXPANDED_BYTES: u64 = 1 << 14;

/// The operations in a name such as `__myl_ReshTran_myl0_3`.
pub(super) fn operations(name: &str) -> Vec<&str> {
    let list =
        name.strip_prefix("__myl_").and_then(|rest| rest.split('_').next()).unwrap_or_default();
    let starts: Vec<_> =
        list.match_indices(char::is_uppercase).map(|(at, _)| at).chain([list.len()]).collect();
    starts.windows(2).map(|ends| &list[ends[0]..ends[1]]).collect()
}

fn kind_of(step: &ListedStep) -> KernelKind {
    let (operations, layer_type) = (operations(&step.name), step.layer_type.to_ascii_lowercase());
    let has = |operation| operations.contains(&operation);
    let is = |words: &[&str]| words.iter().any(|word| layer_type.contains(word));
    if ["_gemm_mha", "_gemv_mha"].iter().any(|start| step.name.starts_with(start)) {
        KernelKind::Attention
    } else if has("Corr") || is(&["correlation", "conv"]) {
        KernelKind::Convolution
    } else if has("Fc") || is(&["gemm", "matrixmultiply"]) {
        KernelKind::Matmul
    } else if (has("Maxr") && has("Exp")) || is(&["softmax"]) {
        KernelKind::Softmax
    } else if (has("Mean") && (has("Sqrt") || has("Mul"))) || is(&["normalization"]) {
        KernelKind::Normalization
    } else if is(&["copy", "reformat", "shuffle"])
        || (!operations.is_empty()
            && operations.iter().all(|operation| MOVEMENTS.contains(operation)))
    {
        KernelKind::Movement
    } else {
        KernelKind::Other
    }
}

pub(super) fn dimension(length: i64) -> ReportedDim {
    if length < 0 { ReportedDim::Dynamic("?".into()) } else { ReportedDim::Fixed(length) }
}

fn kernel(step: &ListedStep) -> Kernel {
    let tensors = |listed: &[ListedTensor]| {
        let tensor = |tensor: &ListedTensor| KernelTensor {
            dtype: tensor.dtype,
            shape: tensor.shape.iter().copied().map(dimension).collect(),
        };
        listed.iter().map(tensor).collect()
    };
    let bytes = |tensor: &ListedTensor| {
        let times = |bits: u64, &length: &i64| bits.checked_mul(length.try_into().ok()?);
        Some(tensor.shape.iter().try_fold(tensor.dtype?.bits() as u64, times)?.div_ceil(8))
    };
    let has_details = !step.layer_type.is_empty();
    Kernel {
        name: step.name.clone(),
        kind: kind_of(step),
        nodes: step.nodes.clone(),
        inputs: tensors(&step.inputs),
        outputs: tensors(&step.outputs),
        bytes: step
            .inputs
            .iter()
            .chain(&step.outputs)
            .map(bytes)
            .sum::<Option<_>>()
            .filter(|_| has_details),
    }
}

/// A copy to the host, whose result decides a shape or a branch.
fn waits_for_the_gpu(step: &ListedStep) -> bool {
    step.layer_type == "DeviceToShapeHost" || step.name.starts_with("copy_d2h")
}

/// Whether a softmax lies between two matmuls that each multiply two activations.
fn is_in_attention(kernels: &[Kernel], at: usize) -> bool {
    let is_matmul = |kernel: &&Kernel| kernel.kind == KernelKind::Matmul;
    let has_no_weights = |kernel: &Kernel| kernel.inputs.len() > 1;
    // The projection of the values may come in between, on either side.
    kernels[..at].iter().rev().filter(is_matmul).take(2).any(has_no_weights)
        && kernels[at..].iter().filter(is_matmul).take(2).any(has_no_weights)
}

/// A fused residual or bias may be float32 in a 16-bit matmul, so all the inputs must be.
fn is_float32_product(kernel: &Kernel) -> bool {
    matches!(kernel.kind, KernelKind::Attention | KernelKind::Convolution | KernelKind::Matmul)
        && !kernel.inputs.is_empty()
        && kernel
            .inputs
            .iter()
            .all(|tensor| matches!(tensor.dtype, Some(DType::Float32 | DType::Bool)))
}

/// Whether a kernel makes many floats out of nothing but constants.
fn expands_weights(kernel: &Kernel) -> bool {
    let is_generated =
        operations(&kernel.name).iter().any(|name| ["Iota", "Rand", "Repl"].contains(name));
    let has_floats = kernel.outputs.iter().any(|tensor| tensor.dtype.is_some_and(DType::is_float));
    kernel.inputs.is_empty()
        && has_floats
        && !is_generated
        && kernel.bytes >= Some(FEWEST_EXPANDED_BYTES)
}

pub(super) fn distinct<'n>(lists: impl Iterator<Item = &'n Vec<String>>) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    lists.flatten().filter(|node| seen.insert(*node)).cloned().collect()
}

/// Whether a matmul or a convolution of these nodes reads no quantized activation.
fn is_dequantized_first(kernel: &Kernel, quantized: &[&str]) -> bool {
    let is_quantized = |tensor: &KernelTensor| {
        tensor.dtype.is_some_and(|dtype| dtype.bits() <= 8 && dtype != DType::Bool)
    };
    matches!(kernel.kind, KernelKind::Convolution | KernelKind::Matmul)
        && kernel.nodes.iter().any(|node| quantized.contains(&node.as_str()))
        && !kernel.inputs.iter().any(is_quantized)
}

/// `quantized` has the nodes whose activations are quantized.
pub(super) fn analyse(steps: &[ListedStep], quantized: &[&str]) -> (Vec<Kernel>, Vec<Finding>) {
    let kernels: Vec<_> =
        steps.iter().filter(|step| !ON_THE_HOST.contains(&&*step.layer_type)).map(kernel).collect();
    let finding = |kind, applies: &dyn Fn(usize, &Kernel) -> bool| {
        let found: Vec<_> = (0..kernels.len()).filter(|&at| applies(at, &kernels[at])).collect();
        Finding {
            kind,
            count: found.len(),
            nodes: distinct(found.iter().map(|&at| &kernels[at].nodes)),
            kernels: found,
        }
    };
    // A copy has no nodes of its own, so a wait gets those of the last step that has some.
    let waits: Vec<_> = (0..steps.len()).filter(|&at| waits_for_the_gpu(&steps[at])).collect();
    let causes = waits.iter().filter_map(|&at| {
        steps[..=at].iter().map(|step| &step.nodes).rfind(|nodes| !nodes.is_empty())
    });
    let mut findings = vec![
        Finding {
            kind: FindingKind::HostWait,
            count: waits.len(),
            kernels: Vec::new(),
            nodes: distinct(causes),
        },
        finding(FindingKind::UnfusedAttention, &|at, kernel| {
            kernel.kind == KernelKind::Softmax && is_in_attention(&kernels, at)
        }),
        finding(FindingKind::Float32Matmul, &|_, kernel| is_float32_product(kernel)),
        finding(FindingKind::UnfusedQuantization, &|_, kernel| {
            is_dequantized_first(kernel, quantized)
        }),
        finding(FindingKind::OnlyMoves, &|_, kernel| kernel.kind == KernelKind::Movement),
        finding(FindingKind::ExpandedWeights, &|_, kernel| expands_weights(kernel)),
    ];
    findings.retain(|finding| finding.count > 0);
    (kernels, findings)
}

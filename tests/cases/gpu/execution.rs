//! The ways to run an engine, on the transformer of the set `race`.

#![expect(unsafe_code)]

use std::path::Path;

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use trtforge::convert::{Builder, DType, Dim, Span, Tensor};
use trtforge::cuda::cudarc::driver::result::{memcpy_dtoh_async, memcpy_htod_async};
use trtforge::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use trtforge::cuda::{DeviceBuffer, ForeignStream};
use trtforge::tensorrt::{BuildOptions, ContextOptions, Operand, Runner, ShapeRange};
use trtforge::{CacheSettings, Compiler, Settings, ShapeOptions};
use trtforge_layers::Network;

use super::GPU_TOLERANCE;
use super::{compiled, gpu, load, plan, runner};
use crate::case::Case;
use crate::{builder, trial};

type Check = fn(&Case, &[u8]) -> Result<()>;

pub fn trials(root: &Path) -> Vec<Trial> {
    let checks: [(&str, Check); 9] = [
        ("threads_and_graphs", threads_and_graphs),
        ("own_buffers_and_stream", own_buffers_and_stream),
        ("in_the_callers_graph", in_the_callers_graph),
        ("buffers_are_reused", buffers_are_reused),
        ("runtime_cache", runtime_cache),
        ("layer_times", layer_times),
        ("errors", errors),
        ("profiles_and_values", profiles_and_values),
        ("data_dependent_outputs", data_dependent_outputs),
    ];
    let of_check = |(name, check): (&str, Check)| {
        let folder = root.join("race/transformer");
        trial(format!("{}execution::{name}", super::prefix()), move || {
            let case = Case::read(&folder, GPU_TOLERANCE)?;
            let compiled = compiled(&case)?;
            check(
                &case,
                &plan(
                    &builder()?.define(&compiled.network)?,
                    BuildOptions { detailed: true, ..compiled.build_options(&Default::default()) },
                )?,
            )
        })
    };
    let model = root.join("exact/one_integer_is_a_shape_and_one_is_data/model.onnx");
    let for_triton = trial(format!("{}execution::shape_tensors", super::prefix()), move || {
        shape_tensors(&model)
    });
    checks.map(of_check).into_iter().chain([for_triton]).collect()
}

/// Triton must be told those of the engine, whichever inputs have ranges for their values.
fn shape_tensors(model: &Path) -> Result<()> {
    let values = ["count=1:2:3", "factor=1:2:3"].map(|range| range.parse().unwrap()).into();
    let shapes = vec![ShapeOptions { values, ..ShapeOptions::default() }];
    let mut settings = Settings { shapes, cache: CacheSettings::off(), ..Settings::default() };
    settings.target.gpus = Some(super::targets());
    let compiled = Compiler::new(settings).compile(&trtforge::read_model(model)?)?;
    let flagged = compiled.shape_tensors(&compiled.build()?)?;
    ensure!(flagged == ["count"], "{flagged:?}");
    Ok(())
}

fn threads_and_graphs(case: &Case, plan: &[u8]) -> Result<()> {
    let engine = &load(plan)?;
    let work = |cuda_graph: bool| {
        let mut runner = Runner::new(
            engine.context(&ContextOptions { cuda_graph, ..ContextOptions::default() })?,
        );
        // Repeats let a graph be captured and replayed, and the change of shape then outdates it.
        (0..2).try_for_each(|_| {
            case.check(|inputs| (0..4).try_fold(Vec::new(), |_, _| Ok(runner.run(inputs)?)))
        })
    };
    std::thread::scope(|scope| {
        [false, true, false, true]
            .map(|graph| scope.spawn(move || work(graph)))
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

fn own_buffers_and_stream(case: &Case, plan: &[u8]) -> Result<()> {
    let (engine, gpu) = (load(plan)?, gpu()?);
    let stream = gpu.new_stream()?;
    let mut context = engine
        .context(&ContextOptions { stream: Some(stream.clone()), ..ContextOptions::default() })?;
    case.check(|inputs| {
        context.set_shapes(inputs.iter().map(Tensor::shape))?;
        let [input, output] = [
            DeviceBuffer::new(&gpu, context.bytes_needed(0)?)?,
            DeviceBuffer::new(&gpu, context.bytes_needed(1)?)?,
        ];
        let mut bytes = vec![0u8; output.size()];
        // SAFETY: the sizes are the context's, and the stream is waited for while all memory lives.
        unsafe {
            ensure!(
                context.enqueue(&[(input.address(), input.size()), (output.address(), 1)]).is_err(),
                "a short buffer is accepted"
            );
            let misaligned =
                [(input.address() + 4, input.size()), (output.address(), output.size())];
            ensure!(context.enqueue(&misaligned).is_err(), "a misaligned buffer is accepted");
            memcpy_htod_async(input.address(), &inputs[0].bytes()[..], stream.cu_stream())?;
            context
                .enqueue(&[(input.address(), input.size()), (output.address(), output.size())])?;
            memcpy_dtoh_async(&mut bytes, output.address(), stream.cu_stream())?;
        }
        ensure!(
            !super::is_stand_in() || bytes.iter().all(|&byte| byte == 0),
            "a missing wait would not show"
        );
        stream.synchronize()?;
        Ok(vec![Tensor::from_storage(engine.outputs()[0].dtype, context.shape(1).unwrap(), bytes)])
    })
}

/// As under `torch.cuda.graph`. Each graph runs after a call with other shapes.
fn in_the_callers_graph(case: &Case, plan: &[u8]) -> Result<()> {
    let (engine, gpu) = (load(plan)?, gpu()?);
    let (mut runner, stream) = (runner(&engine)?, gpu.new_stream()?);
    let theirs = ForeignStream::of(&stream);
    case.check(|inputs| {
        let x = &inputs[0];
        let y = runner.run(inputs)?.remove(0);
        let [input, output] = [x, &y].map(|tensor| DeviceBuffer::new(&gpu, tensor.bytes().len()));
        let (input, output) = (input?, output?);
        let operand = [Operand::Device {
            dtype: x.dtype(),
            shape: x.shape().into(),
            address: input.address(),
        }];
        let mut bytes = vec![0u8; output.size()];
        // SAFETY: the sizes are the tensors', and the stream is waited for while all memory lives.
        unsafe {
            let mut call =
                || runner.run_into(&operand, theirs, &mut |_, _, _| Ok(output.address()));
            memcpy_htod_async(input.address(), &vec![0u8; input.size()][..], stream.cu_stream())?;
            call()?;
            stream.synchronize()?;
            stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            let captured = call();
            let graph = stream.end_capture(
                CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
            )?;
            captured?;
            case.data_sets.iter().try_for_each(|other| runner.run(&other.inputs).map(drop))?;
            memcpy_htod_async(input.address(), &x.bytes()[..], stream.cu_stream())?;
            graph.as_ref().context("nothing was captured")?.launch()?;
            memcpy_dtoh_async(&mut bytes, output.address(), stream.cu_stream())?;
            stream.synchronize()?;
        }
        Ok(vec![Tensor::from_storage(y.dtype(), y.shape(), bytes)])
    })
}

fn buffers_are_reused(case: &Case, plan: &[u8]) -> Result<()> {
    let engine = load(plan)?;
    let mut runner = runner(&engine)?;
    let mut addresses = Vec::new();
    for largest_first in [1, 0, 1] {
        runner.run(&case.data_sets[largest_first].inputs)?;
        addresses.push((runner.input_mut(0).as_ptr(), runner.output(0).unwrap().1.as_ptr()));
    }
    ensure!(addresses.iter().all(|pair| *pair == addresses[0]), "a buffer was allocated again");
    Ok(())
}

fn runtime_cache(case: &Case, plan: &[u8]) -> Result<()> {
    let (first, mut second) = (load(plan)?, load(plan)?);
    case.check(|inputs| Ok(runner(&first)?.run(inputs)?))?;
    let is_rtx = builder()?.version().product == trtforge::tensorrt::Product::Rtx;
    ensure!(!second.load_runtime_cache(b"not a cache"));
    ensure!(first.runtime_cache().is_some_and(|cache| second.load_runtime_cache(&cache)) == is_rtx);
    case.check(|inputs| Ok(runner(&second)?.run(inputs)?))
}

fn layer_times(case: &Case, plan: &[u8]) -> Result<()> {
    let engine = load(plan)?;
    let mut runner = Runner::new(
        engine.context(&ContextOptions { time_layers: true, ..ContextOptions::default() })?,
    );
    runner.run(&case.data_sets[1].inputs)?;
    let times = runner.context().layer_times();
    let is_node = |name: &String| case.model.graph.nodes.iter().any(|node| node.name == *name);
    ensure!(
        times.iter().any(|layer| !layer.time.is_zero() && layer.nodes.iter().any(is_node)),
        "no layer has a time and a node: {times:?}"
    );
    Ok(())
}

fn errors(case: &Case, plan: &[u8]) -> Result<()> {
    let error = load(&plan[..plan.len() / 2]).err().map(|error| error.to_string());
    ensure!(error.is_some_and(|error| error.contains("cannot load the engine")));
    let engine = load(plan)?;
    let mut runner = runner(&engine)?;
    let too_large = trtforge::internals::sample_tensor(trtforge::DType::Float32, &[9, 16, 256], 0);
    ensure!(
        runner.run(&[too_large]).is_err_and(|error| error.to_string().contains("the engine takes"))
    );
    case.check(|inputs| Ok(runner.run(inputs)?))
}

/// On a network of its own, which gives the first `size` elements of `x`.
fn profiles_and_values(_: &Case, _: &[u8]) -> Result<()> {
    let (b, symbol) =
        (Builder::default(), |max| Dim::symbol(None, trtforge_tensor::Bounds::new(1, max)));
    let (x, size) = (b.input("x", DType::Float32, vec![symbol(8)])?, symbol(6));
    b.with_elements(&b.input("size", DType::Int64, vec![1.into()])?, vec![size.clone()]);
    b.output("y", &b.slice(&x, 0, Span::new(0, size.min(&x.shape()[0])))?)?;
    let range = |input: &str, min, max, values| ShapeRange {
        input: input.into(),
        min: vec![min],
        opt: vec![max],
        max: vec![max],
        values,
    };
    let profile = |min, max, [least, most]: [i64; 2]| {
        vec![
            range("x", min, max, None),
            range("size", 1, 1, Some([vec![least], vec![most], vec![most]])),
        ]
    };
    let profiles = vec![profile(2, 3, [1, 2]), profile(6, 8, [4, 6])];
    let engine = super::engine(&b.finish(), BuildOptions { profiles, ..BuildOptions::default() })?;
    let (mut runner, counting) = (runner(&engine)?, |count: i64| {
        Tensor::vector((0..count).map(|number| number as f32).collect())
    });
    for (length, size) in [(3, 1), (3, 2), (7, 5), (2, 2)] {
        ensure!(runner.run(&[counting(length), Tensor::vector(vec![size])])? == [counting(size)]);
    }
    ensure!(
        runner.run(&[counting(7), Tensor::vector(vec![1i64])]).is_err(),
        "two profiles were mixed"
    );
    Ok(())
}

/// Its output has as many elements as its input says.
fn counting_network() -> Result<Network> {
    let b = Builder::default();
    let count = b.cast(&b.input("x", DType::Float32, vec![1.into()])?, DType::Int64)?;
    b.output("y", &b.iota(b.element(&count)?.max(0), DType::Int64)?)?;
    Ok(b.finish())
}

fn data_dependent_outputs(_: &Case, _: &[u8]) -> Result<()> {
    let engine = super::engine(&counting_network()?, BuildOptions::default())?;
    let mut runner = runner(&engine)?;
    for count in [0, 11, 100_000, 0, 112] {
        ensure!(
            runner.run(&[Tensor::vector(vec![count as f32])])?
                == [Tensor::vector((0..count).collect::<Vec<i64>>())]
        );
    }

    // The same in the caller's own buffer, which the context must not replace.
    let (mut context, gpu) = (engine.context(&ContextOptions::default())?, gpu()?);
    context.set_shapes([&[1][..]].into_iter())?;
    // TensorRT's bound for a range can exceed any GPU's memory.
    let Ok(bound @ ..=1_000_000_000) = context.bytes_needed(1) else { return Ok(()) };
    let [input, output] = [DeviceBuffer::new(&gpu, 4)?, DeviceBuffer::new(&gpu, bound)?];
    // SAFETY: the sizes are the context's, and the stream is waited for while all memory lives.
    unsafe {
        memcpy_htod_async(input.address(), &[3f32], context.stream().cu_stream())?;
        context.enqueue(&[(input.address(), 4), (output.address(), bound)])?;
    }
    context.stream().synchronize()?;
    ensure!(context.shape(1) == Some(&[3]) && context.output_address(1) == output.address());
    Ok(())
}

//! A network with every kind of layer.

use std::collections::BTreeSet;

use strum::{VariantArray, VariantNames};
use trtforge::convert::{Builder, Dim, Result, Span, Value};
use trtforge::tensorrt::{BuildOptions, ShapeRange};
use trtforge::{DType, Tensor};
use trtforge_layers::*;
use trtforge_tensor::Bounds;

/// A network in which every layer is an output, with parameters that are not TensorRT's defaults.
struct Sampler {
    b: Builder,
    inputs: std::cell::Cell<usize>,
}

impl Sampler {
    fn input(&self, dtype: DType, shape: &[i64]) -> Value {
        let dim = |&length: &i64| {
            if length < 0 { Dim::symbol(None, Bounds::new(2, 8)) } else { length.into() }
        };
        let name = format!("input{}", self.inputs.replace(self.inputs.get() + 1));
        self.b.input(&name, dtype, shape.iter().map(dim).collect()).unwrap()
    }

    fn float(&self, shape: &[i64]) -> Value {
        self.input(DType::Float32, shape)
    }

    fn keep(&self, value: Result<Value>) -> Value {
        let value = value.unwrap();
        self.b
            .output(&format!("output{}", self.inputs.replace(self.inputs.get() + 1)), &value)
            .unwrap();
        value
    }

    fn layer(&self, kind: LayerKind, inputs: &[&Value]) -> Value {
        self.keep(self.b.layer(kind, inputs))
    }

    fn arithmetic(&self) {
        let (x, y, mask) =
            (self.float(&[2, 4, 4]), self.float(&[1, 4, 4]), self.input(DType::Bool, &[2, 4, 4]));
        for &function in ActivationType::VARIANTS {
            let [alpha, beta] = [(1, 0.25), (2, 1.5)]
                .map(|(nth, value)| if nth <= function.parameter_count() { value } else { 0.0 });
            self.keep(self.b.activation_with(function, &x, alpha, beta));
        }
        for &operation in ElementWiseOperation::VARIANTS {
            self.layer(
                LayerKind::ElementWise(operation),
                &if operation.is_logical() { [&mask, &mask] } else { [&x, &y] },
            );
        }
        for &operation in UnaryOperation::VARIANTS {
            self.layer(
                LayerKind::Unary(operation),
                &[if operation == UnaryOperation::Not { &mask } else { &x }],
            );
        }
        for (index, &operation) in ReduceOperation::VARIANTS.iter().enumerate() {
            self.layer(
                LayerKind::Reduce { operation, axes: vec![0, 2], keep_dims: index % 2 == 0 },
                &[&x],
            );
        }
        self.layer(LayerKind::Cast(DType::Int64), &[&x]);
        self.layer(
            LayerKind::Cumulative { exclusive: true, reverse: false },
            &[&x, &Value::from_dim(1)],
        );
        self.layer(
            LayerKind::Cumulative { exclusive: false, reverse: true },
            &[&y, &Value::from_dim(1)],
        );
        self.layer(
            LayerKind::MatrixMultiply(MatrixOperation::Transpose, MatrixOperation::Vector),
            &[&x, &self.float(&[2, 4])],
        );
        let channels = self.float(&[1, 4, 1]);
        self.layer(
            LayerKind::Normalization { axes: vec![2], epsilon: 0.125.into(), groups: 2 },
            &[&x, &channels, &channels],
        );
        for &distribution in Distribution::VARIANTS {
            self.keep(self.b.random(distribution, &[50_000.into()], [2.0, 5.0]));
        }
        self.layer(LayerKind::ParametricRelu, &[&x, &y]);
        self.layer(LayerKind::Select, &[&mask, &x, &y]);
        self.layer(LayerKind::SoftMax { axis: 1 }, &[&x]);
        self.layer(
            LayerKind::TopK {
                operation: TopKOperation::Min,
                k: Some(3),
                axis: 1,
                indices: DType::Int64,
            },
            &[&x],
        );
        let scales = Value::from(Tensor::vector(vec![0.5f32, 1.0, 2.0, 4.0]));
        let quantized = self
            .b
            .layer(LayerKind::Quantize { axis: Some(1), to: DType::Int8 }, &[&x, &scales])
            .unwrap();
        self.layer(
            LayerKind::Dequantize { axis: Some(1), to: DType::Float32 },
            &[&quantized, &scales],
        );
        let (rows, unit) = (self.float(&[2, 32]), Value::number(DType::Float32, 0.5));
        let [codes, scales] = self.b.quantize_dynamically(&rows, &unit, 1).unwrap().unwrap();
        let scales = self
            .b
            .layer(LayerKind::Dequantize { axis: None, to: DType::Float32 }, &[&scales, &unit])
            .unwrap();
        self.layer(LayerKind::Dequantize { axis: Some(1), to: DType::Float32 }, &[&codes, &scales]);
    }

    fn attention(&self) {
        let (query, keys, angles) =
            (self.float(&[2, 4, 3, 8]), self.float(&[2, 2, 5, 8]), self.float(&[2, 3, 2]));
        for &causal in CausalMaskKind::VARIANTS {
            self.layer(LayerKind::Attention { causal, zeroes_nan: false }, &[&query, &keys, &keys]);
        }
        self.layer(
            LayerKind::Attention { causal: CausalMaskKind::None, zeroes_nan: false },
            &[&query, &keys, &keys, &self.float(&[2, 1, 3, 5])],
        );
        self.layer(
            LayerKind::RotaryEmbedding { interleaved: true, width: 4 },
            &[&query, &angles, &angles],
        );
        let (table, positions) = (self.float(&[9, 4]), self.input(DType::Int64, &[2, 3]));
        self.layer(
            LayerKind::RotaryEmbedding { interleaved: false, width: 0 },
            &[&query, &table, &table, &positions],
        );
        let (cache, starts) = (self.float(&[2, 4, 6, 8]), self.input(DType::Int32, &[2]));
        self.layer(LayerKind::KvCacheUpdate, &[&cache, &query, &starts]);
    }

    fn movement(&self) {
        let (x, indices) = (self.float(&[2, 3, 4]), self.input(DType::Int64, &[2, 3, 1]));
        self.layer(LayerKind::Concatenation { axis: 2 }, &[&x, &x, &self.float(&[2, 3, 1])]);
        self.layer(LayerKind::Identity, &[&x]);
        self.layer(
            LayerKind::OneHot { axis: 1 },
            &[&indices, &self.float(&[2]), &Value::from_dim(3)],
        );
        let lengths = Value::from(Tensor::vector(vec![2i32, 4, 3]));
        self.layer(LayerKind::ReverseSequence { batch_axis: 1, sequence_axis: 2 }, &[&x, &lengths]);
        for (mode, axis, batch_dims) in
            [(GatherMode::Default, 1, 0), (GatherMode::Element, 2, 0), (GatherMode::Nd, 0, 1)]
        {
            self.layer(LayerKind::Gather { mode, axis, batch_dims }, &[&x, &indices]);
        }
        self.layer(
            LayerKind::Scatter { mode: ScatterMode::Element, axis: 2 },
            &[&x, &indices, &self.float(&[2, 3, 1])],
        );
        self.layer(
            LayerKind::Scatter { mode: ScatterMode::Nd, axis: 0 },
            &[&x, &self.input(DType::Int64, &[1, 2]), &self.float(&[1, 4])],
        );
        let (first, second) = (Some(vec![2, 0, 1]), Some(vec![1, 0]));
        self.layer(
            LayerKind::Shuffle(Shuffle {
                first,
                reshape: Reshape::To(vec![0, -1]),
                zero_is_placeholder: true,
                second,
            }),
            &[&x],
        );
        for &outside in SampleMode::VARIANTS {
            self.keep(self.b.sample(
                &x,
                &[Span::new(1, 1), Span::new(2, 2).by(-1), Span::new(0, 2).by(3)],
                outside,
                None,
            ));
        }
        for dtype in [DType::Bool, DType::Int32, DType::Int64, DType::Float16, DType::BFloat16] {
            self.keep(Ok(Tensor::new(&[1, 3], vec![0i64, 1, 2]).cast(dtype).into()));
        }
        // Dynamic lengths bring the Shape layer, and the forms that take their parameters as inputs.
        let dynamic = self.float(&[-1, -1]);
        let [rows, columns] = dynamic.dims().unwrap();
        self.keep(self.b.reshape(&dynamic, &[columns.clone(), 1.into(), rows.clone()]));
        self.keep(self.b.pad(&dynamic, &[(rows.clone(), 1.into())], 7));
        // A state with another symbol for its length brings the Assertion layer.
        let (other, body) = (self.float(&[-1, -1]), self.b.repeat());
        body.limit(TripLimit::Count, &Value::from_dim(1)).unwrap();
        let state = body.recurrence(&dynamic).unwrap();
        body.update(&state, &other).unwrap();
        self.keep(self.b.iota(&rows, DType::Int64));
        self.keep(
            self.b.top_k(TopKOperation::Max, &dynamic, &(columns - 1), 1).map(|[values, _]| values),
        );
    }

    fn spatial(&self) {
        let x = self.float(&[1, 4, 9, 9]);
        let window = |mode, dilation| Window {
            size: vec![3, 2],
            stride: vec![2, 1],
            dilation,
            padding: Padding { mode, before: vec![1, 0], after: vec![2, 1] },
        };
        let ramp = |count: usize| Some(Tensor::vector((0..count).map(|n| n as f32).collect()));
        self.layer(
            LayerKind::Lrn { window: 3, alpha: 0.5.into(), beta: 0.75.into(), k: 2.0.into() },
            &[&x],
        );
        self.layer(LayerKind::Scale { axis: 1, scale: ramp(4), shift: ramp(4) }, &[&x]);
        for &mode in PaddingMode::VARIANTS {
            let layer = Convolution {
                window: window(mode, vec![1, 2]),
                output_channels: 6,
                groups: 2,
                kernel: ramp(72),
                bias: ramp(6),
            };
            self.layer(LayerKind::Convolution(layer.clone()), &[&x]);
            // TensorRT-RTX builds no deconvolution that is both strided and dilated.
            self.layer(
                LayerKind::Deconvolution(Convolution {
                    window: window(mode, vec![1, 1]),
                    ..layer.clone()
                }),
                &[&x],
            );
            self.layer(
                LayerKind::Convolution(Convolution { kernel: None, ..layer }),
                &[&x, &self.float(&[6, 2, 3, 2])],
            );
            for &function in PoolingType::VARIANTS {
                let average_excludes_padding = function == PoolingType::Max;
                self.layer(
                    LayerKind::Pooling(Pooling {
                        function,
                        window: window(mode, vec![1, 1]),
                        average_excludes_padding,
                    }),
                    &[&x],
                );
            }
        }
        let scales = ResizeTarget::Scales([1.0, 1.0, 2.0, 1.5].map(Real::from).into());
        for (target, &interpolation) in
            [ResizeTarget::Shape(vec![1, 4, 5, 12]), scales, ResizeTarget::Input]
                .into_iter()
                .zip(InterpolationMode::VARIANTS)
        {
            let shape = (target == ResizeTarget::Input)
                .then(|| Value::from(Tensor::vector(vec![1i64, 4, 3, 3])));
            let layer = Resize {
                target,
                interpolation,
                coordinates: ResizeCoordinateTransformation::HalfPixel,
                single_pixel: ResizeSelector::Upper,
                rounding: ResizeRoundMode::Ceil,
                cubic_coefficient: (-0.5).into(),
                exclude_outside: true,
            };
            self.layer(
                LayerKind::Resize(layer),
                &[&x].into_iter().chain(&shape).collect::<Vec<_>>(),
            );
            self.layer(
                LayerKind::GridSample {
                    interpolation,
                    align_corners: true,
                    outside: SampleMode::Reflect,
                },
                &[&x, &self.float(&[1, 2, 2, 2])],
            );
        }
    }

    fn regions(&self) -> Result<()> {
        let (b, x) = (&self.b, self.float(&[2, 3]));
        let branch = b.branch(&self.input(DType::Bool, &[]))?;
        let sides = [b.exp(&branch.enter(&x)?)?, b.neg(&branch.enter(&x)?)?];
        self.keep(branch.join(&sides[..1], &sides[1..]).map(|mut joined| joined.remove(0)));
        let body = b.repeat();
        body.limit(TripLimit::Count, &Value::from_dim(3))?;
        let total = body.recurrence(&self.float(&[2]))?;
        let next = b.add(&total, body.iterate(&x, 1, true)?)?;
        body.update(&total, &next)?;
        self.keep(body.last(&total));
        self.keep(body.collect(&next, &3.into(), 1, true));
        Ok(())
    }
}

pub fn every_layer_kind() -> Network {
    let sampler = Sampler { b: Builder::default(), inputs: 0.into() };
    sampler.b.set_source("sample".into());
    sampler.arithmetic();
    sampler.attention();
    sampler.movement();
    sampler.spatial();
    sampler.regions().unwrap();
    let network = sampler.b.finish();
    let covered: BTreeSet<&str> = network.layers.iter().map(|layer| layer.kind.name()).collect();
    assert_eq!(covered, LayerKind::VARIANTS.iter().copied().collect());
    network
}

/// Each output of [`every_layer_kind`] as a network of its own, with a name and the options to build it.
pub fn each_alone() -> Vec<(String, Network, BuildOptions)> {
    let whole = every_layer_kind();
    let alone = |output: &Port| {
        let mut network = Network { outputs: vec![output.clone()], ..whole.clone() };
        network.layers.retain(|layer| layer.kind != LayerKind::Assertion);
        network.remove_dead_layers();
        network.inputs.retain(|port| {
            network.layers.iter().any(|layer| layer.inputs.contains(&Some(port.tensor)))
        });
        let range = |port: &Port| {
            let shape = |pick: fn(Bounds) -> i64| {
                network[port.tensor].shape.iter().map(|dim| pick(dim.bounds()) as usize).collect()
            };
            ShapeRange {
                input: port.name.clone(),
                min: shape(|b| b.min),
                opt: shape(|b| b.min.midpoint(b.max)),
                max: shape(|b| b.max),
                values: None,
            }
        };
        let options = BuildOptions {
            profiles: vec![network.inputs.iter().map(range).collect()],
            ..BuildOptions::default()
        };
        (
            format!("{}_{}", network.layers.last().unwrap().kind.name(), output.name),
            network,
            options,
        )
    };
    whole.outputs.iter().map(alone).collect()
}

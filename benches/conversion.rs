//! Reading, converting and dispatch, which need no library.

mod support;

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use trtforge::convert::OpKind;

fn models(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("model");
    group.sample_size(10);
    for nodes in [1_000, 10_000, 100_000] {
        let file = support::residual_model(nodes);
        let read = || trtforge::read_model(file.path()).unwrap();
        group.throughput(Throughput::Elements(nodes as u64));
        group.bench_function(BenchmarkId::new("read", nodes), |bencher| bencher.iter(read));
        group.bench_with_input(BenchmarkId::new("convert", nodes), &read(), |bencher, model| {
            bencher.iter(|| support::compile(model))
        });
    }
}

fn dispatch(criterion: &mut Criterion) {
    let (registry, relu, reduction) =
        (trtforge::converters().unwrap(), OpKind::named("Relu"), OpKind::named("ReduceMean"));
    let mut group = criterion.benchmark_group("dispatch");
    group.bench_function("intern", |bencher| bencher.iter(|| OpKind::named(black_box("Relu"))));
    group.bench_function("own converter", |bencher| {
        bencher.iter(|| registry.lookup(black_box(relu), 18))
    });
    group.bench_function("family converter", |bencher| {
        bencher.iter(|| registry.lookup(black_box(reduction), 18))
    });
}

criterion_group!(benches, models, dispatch);
criterion_main!(benches);

"""The operator tests of the installed onnx package, as they are."""

import warnings

import layout
import onnx
from onnx.backend.test.case import node

RANDOM_RESULTS = ("test_bernoulli", "test_training_dropout")


def has_plain_tensors(graph):
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    return not {onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING} & set(types)


def write_all(folder):
    with warnings.catch_warnings(action="ignore"):
        tests = node.collect_testcases(None)
    for test in tests:
        graph = test.model.graph
        is_standard = all(step.domain == "" for step in graph.node)
        # An expanded test repeats another with the operator replaced by its definition.
        is_skipped = "_expanded" in test.name or test.name.startswith(RANDOM_RESULTS)
        if is_standard and has_plain_tensors(graph) and not is_skipped:
            layout.save(folder / test.name.removeprefix("test_"), test.model, test.data_sets)

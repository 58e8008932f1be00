"""ONNX's own runner on its operator tests, in which every operand is an input of the model."""

import re
import unittest
import warnings
from pathlib import Path

import numpy as np
import onnx.backend.base
import onnx.backend.test
import trtforge

RANDOM_RESULTS = ("test_bernoulli", "test_training_dropout")
# These do not count as passed. They miss the runner's absolute tolerance of 1e-7, at an element
# that is zero but for rounding on one side.
ROUNDED_NEAR_ZERO = ["test_basic_deform_conv_with_padding", "test_dft_inverse_opset19"]


def outcomes(wanted, **tolerances):
    """By the name of each test that is wanted: `passed`, `refused`, or how it differs."""

    def outcome(case):
        try:
            case.debug()
        except trtforge.Error:
            return "refused"
        except AssertionError as error:
            return str(error)
        return "passed"

    with warnings.catch_warnings(action="ignore"):
        runner = onnx.backend.test.BackendTest(trtforge.backend, __name__, tolerances)
        suite = unittest.defaultTestLoader.loadTestsFromTestCase(
            runner.test_cases["OnnxBackendNodeModelTest"]
        )
        cases = {case.id().rpartition(".")[2]: case for case in suite}
        named = (
            (key.removesuffix("_cpu"), case) for key, case in cases.items() if key.endswith("_cpu")
        )
        return {name: outcome(case) for name, case in named if wanted(name)}


def test_onnxs_runner_finds_no_wrong_result():
    results = outcomes(lambda name: "_expanded" not in name and not name.startswith(RANDOM_RESULTS))
    differing = {name: text for name, text in results.items() if text not in ("passed", "refused")}
    assert [*differing] == ROUNDED_NEAR_ZERO, "\n".join(differing.values())
    again = outcomes(differing.__contains__, **{name: {"atol": 1e-6} for name in differing})
    assert again == dict.fromkeys(differing, "passed")
    page = (Path(__file__).parents[3] / "docs/coverage.md").read_text()
    published = re.search(r"passes ([\d,]+) of its ([\d,]+)", page).groups()
    assert published == (f"{[*results.values()].count('passed'):,}", f"{len(results):,}")


def test_the_module_is_a_backend_that_runs_one_node():
    assert isinstance(trtforge.backend, onnx.backend.base.Backend)
    node = onnx.helper.make_node("Sub", ["a", "b"], ["difference"])
    outputs = trtforge.backend.run_node(node, [np.float32([3, 5]), np.float32([1])])
    assert outputs["difference"].tolist() == outputs[0].tolist() == [2, 4]

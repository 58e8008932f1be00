"""A compiled module in the place of its original, and programs of `torch.export`."""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import trtforge
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.config = nn.Linear(4, 4), {"channels": 4}

    def forward(self, sample, timestep, mask=None, scale=1.0, return_dict=True):
        result = self.linear(sample) * timestep * scale
        return Transformer2DModelOutput(sample=result) if return_dict else (result,)


def test_it_takes_and_returns_what_the_original_does():
    module, x, time = Denoiser(), torch.randn(2, 4), torch.tensor(3)
    model = trtforge.compile(module, example_inputs=(x, time))
    assert isinstance(model, nn.Module) and isinstance(model, trtforge.CompiledModel)
    assert (model.config, model.dtype, model.device) == (module.config, x.dtype, x.device)
    assert inspect.signature(model.forward) == inspect.signature(module.forward)
    result = model(x, 5, mask=None, scale=1.0)
    assert type(result) is Transformer2DModelOutput
    assert_close(result.sample, module(x, 5).sample)
    assert_close(model(x, time, return_dict=False), module(x, time, return_dict=False))
    for wrong, cause in [({"scale": 2.0}, "scale"), ({"mask": x}, "mask")]:
        with pytest.raises(trtforge.InputError, match=cause):
            model(x, time, **wrong)
    with pytest.raises(trtforge.InputError, match="`timestep` was compiled as .*int64"):
        model(x, 0.5)
    assert model.half()(x.half(), time).sample.dtype == torch.float16
    assert module.linear.weight.dtype == torch.float32
    engine = model.build()
    assert isinstance(engine, nn.Module) and engine.config is module.config


def test_it_is_a_child_and_is_exported():
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    model = trtforge.compile(module, example_inputs=(x,), dims={"batch": (1, 2, 4)})
    parent, calls = nn.Sequential(model, nn.ReLU()), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert_close(parent(x), module(x).relu())
    assert calls == [1]
    assert_close(trtforge.compile(parent, example_inputs=(x,))(x), module(x).relu())
    trtforge.export(model, "linear.onnx")
    assert onnx.load("linear.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param
    with pytest.raises(trtforge.OptionError, match="keeps its options"):
        trtforge.export(model, "linear.onnx", precision="fp16")


class Algebra(nn.Module):
    def forward(self, a, columns, vectors, turns):
        solved = torch.linalg.solve(a, columns), torch.linalg.solve(a, vectors)
        return *solved, torch.linalg.inv(a), a.inverse(), turns * turns.conj() + 1j * turns


def test_inverses_and_complex_numbers():
    def inputs(batch):
        # The zero on the diagonal needs a pivot.
        a = torch.eye(3).roll(1, 0) * 2 + torch.rand(batch, 3, 3).triu(1)
        turns = torch.randn(batch, 5, dtype=torch.complex64)
        return a, torch.randn(batch, 3, 2), torch.randn(batch, 3), turns

    model = trtforge.compile(Algebra(), example_inputs=inputs(2), dims={"batch": (1, 2, 4)})
    other = inputs(4)
    assert_close(model(*other), Algebra()(*other))
    model.verify(other)
    with pytest.raises(trtforge.InputError, match="`turns` was compiled as .*complex64"):
        model(*other[:3], other[3].real)


class Skip(nn.Module):
    def forward(self, x):
        small = nn.functional.avg_pool1d(x, 4, ceil_mode=True)
        if x.shape[-1] % 4:
            return x + nn.functional.interpolate(small, size=x.shape[-1]) * 2
        return x + nn.functional.interpolate(small, scale_factor=4)


def test_a_step_keeps_a_range_off_the_other_branch():
    given = {"example_inputs": (torch.randn(1, 2, 8),), "dynamic_axes": {"x": {2: "length"}}}
    with pytest.raises(trtforge.ConversionError, match="give them a step"):
        trtforge.compile(Skip(), dims={"length": (8, 8, 32)}, **given)
    model = trtforge.compile(Skip(), dims={"length": (8, 8, 32, 4)}, precision="fp16", **given)
    model.verify()
    model.build()
    x = torch.randn(1, 2, 20)
    assert_close(model(x), Skip()(x), atol=1e-2, rtol=0)
    with pytest.raises(trtforge.InputError, match="from 8 to 32 in steps of 4"):
        model(x[..., :9])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x, factor, *, shift):
        return {"y": self.linear(x) * factor + shift}


@pytest.fixture
def program():
    rows = 2 * torch.export.Dim("pairs", min=1, max=8)
    shapes = {"x": {0: rows}, "factor": None, "shift": None}
    args, kwargs = (torch.randn(4, 4), 3), {"shift": torch.randn(3)}
    program = torch.export.export(Scaled(), args, kwargs, dynamic_shapes=shapes)
    torch.export.save(program, "scaled.pt2")
    return program


def test_a_program_brings_its_examples_and_ranges(program):
    x, shift = torch.randn(16, 4), torch.randn(3)
    expected = program.module()(x, 3, shift=shift)
    for source in (program, "scaled.pt2"):
        model = trtforge.compile(source)
        assert_close(model(x, 3, shift=shift), expected)
    with pytest.raises(trtforge.InputError, match="from 2 to 16 in steps of 2"):
        model(x[:5], 3, shift=shift)
    with pytest.raises(trtforge.ConversionError, match="the program holds only for sizes"):
        trtforge.compile(program, dims={"batch": (2, 4, 32)}, dynamic_axes={"x": {0: "batch"}})
    with pytest.raises(trtforge.ConversionError, match="does not hold for the size 3 on axis 0"):
        trtforge.compile(program, shapes={"x": [(2, 4), (4, 4), (16, 4)]})


def test_a_program_keeps_its_guards():
    shapes = ({2: torch.export.Dim.AUTO},)
    program = torch.export.export(Skip(), (torch.randn(1, 2, 8),), dynamic_shapes=shapes)
    ends = [(1, 2, 8), (1, 2, 8), (1, 2, 32)]
    with pytest.raises(trtforge.ConversionError, match="does not hold for the size 9"):
        trtforge.compile(program, shapes={"x": ends})
    x = torch.randn(1, 2, 20)
    assert_close(trtforge.compile(program, shapes={"x": [*ends, (1, 1, 4)]})(x), Skip()(x))


def test_a_programs_own_module_compiles():
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    unlifted = torch.export.export(module, (x,)).module()
    assert_close(trtforge.compile(unlifted, example_inputs=(x,))(x), module(x))


def test_the_command_takes_a_saved_program(program):
    def command(*words):
        done = subprocess.run([sys.executable, "-m", "trtforge", *words], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    assert "x[4, 4] shift[3]" in command("verify", "scaled.pt2")
    x, shift = torch.randn(6, 4), torch.randn(3)
    np.savez("in.npz", x=x, shift=shift)
    files = "--inputs", "in.npz", "--outputs", "out.npz"
    command("run", "scaled.pt2", "--device", "cpu", "--shape", "x=2x4:4x4:6x4:2x1", *files)
    expected = program.module()(x, 3, shift=shift)["y"]
    assert_close(torch.from_numpy(np.load("out.npz")["y"]), expected)


class Branch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_a_failure_is_an_error_with_its_cause_first():
    Path("empty.pt2").write_text("text")
    failures = [
        (Branch(), torch.ones(2), trtforge.ConversionError, "data-dependent"),
        (nn.Linear(4, 3), torch.ones(2), trtforge.InputError, "fails on its example inputs: "),
        ("empty.pt2", None, trtforge.FileError, "no zip archive"),
    ]
    for model, example, kind, cause in failures:
        with pytest.raises(kind) as caught:
            trtforge.compile(model, example_inputs=example)
        assert cause in str(caught.value).splitlines()[0] and "\x1b" not in str(caught.value)


def test_the_diffusion_example_draws_pytorchs_picture():
    subprocess.run([sys.executable, EXAMPLES / "stable_diffusion.py"], check=True)

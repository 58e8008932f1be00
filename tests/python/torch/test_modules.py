"""PyTorch modules."""

from pathlib import Path

import pytest
import torch
import torchvision
import trtforge
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_a_resnet_goes_from_module_to_verified_engine():
    module, x = torchvision.models.resnet18(), torch.rand(1, 3, 64, 64)
    statistics = module.bn1.running_mean.clone()
    model = trtforge.compile(
        module, example_inputs=(x,), dims={"batch": (1, 2, 4)}, precision="fp16"
    )
    shapes = [each["inputs"][0][1][0] for each in model.verify()["comparisons"]]
    model.build().save("resnet.engine")
    assert shapes == [2, 1, 4] and Path("resnet.engine").stat().st_size > 20e6
    assert module.training and torch.equal(module.bn1.running_mean, statistics)
    batch = torch.rand(3, 3, 64, 64, requires_grad=True)
    torch.testing.assert_close(model(batch), module.eval()(batch), atol=2e-2, rtol=0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(50, 32), nn.Linear(32, 32)

    def forward(self, ids, extras, *, scale=1.0):
        hidden = self.linear(self.embedding(ids)) * extras["mask"][..., None] * scale
        return {"pooled": hidden.mean(1), "parts": (hidden, None)}


def arguments(rows, tokens):
    return torch.randint(50, (rows, tokens)), {"mask": torch.rand(rows, tokens)}


AXES = {0: "batch", 1: "tokens"}
BY_NAME = {
    "dims": {"batch": (1, 2, 4), "tokens": (1, 8, 16)},
    "dynamic_axes": {"ids": AXES, "extras_mask": AXES},
}
BY_SHAPE = {"shapes": dict.fromkeys(["ids", "extras_mask"], ((1, 1), (2, 8), (4, 16)))}


@pytest.mark.parametrize("ranges", [BY_NAME, BY_SHAPE])
def test_it_is_called_like_the_module(ranges):
    module, (ids, extras) = Encoder(), arguments(1, 5)
    examples = {"ids": ids, "extras": extras, "scale": 2.0}
    model = trtforge.compile(module, example_inputs=examples, **ranges)
    assert model.output_names == ["pooled", "parts_0"]
    model.verify()
    ids, extras = arguments(3, 11)
    torch.testing.assert_close(model(ids, scale=2.0, extras=extras), module(ids, extras, scale=2.0))
    with pytest.raises(trtforge.InputError, match="compiled for scale=2.0, not 3.0"):
        model(ids, extras, scale=3.0)


def test_verify_compares_with_the_module_itself():
    module = nn.Linear(4, 4)
    model = trtforge.compile(module, example_inputs=torch.rand(2, 4))
    model.verify(torch.rand(2, 4))
    module.bias.data += 1
    with pytest.raises(trtforge.MismatchError, match="`output`(?s:.*)agrees with ONNX Runtime"):
        model.verify()


class BranchesOnSize(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] > 4 else x * 3


def test_a_range_beyond_what_the_code_was_traced_for_is_an_error():
    examples = (torch.rand(3, 2),)
    trtforge.compile(BranchesOnSize(), example_inputs=examples, dims={"batch": (1, 2, 4)}).verify()
    with pytest.raises(trtforge.ConversionError, match="only for sizes from 0 to 4"):
        trtforge.compile(BranchesOnSize(), example_inputs=examples, dims={"batch": (1, 2, 8)})


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return self.function(self, x)


def compile_function(function):
    options = {"example_inputs": torch.rand(3, 2), "dims": {"batch": (1, 2, 200)}}
    return trtforge.compile(Function(function), **options)


@pytest.mark.parametrize(
    ("condition", "rows"),
    [(lambda n: n == 1, 1), (lambda n: n > 1, 1), (lambda n: n == 150, 150), (lambda n: n % 2, 2)],
)
def test_a_size_that_takes_another_branch_is_an_error(condition, rows):
    with pytest.raises(trtforge.ConversionError, match=rf"wrong for `x` of \[{rows}, 2\]"):
        compile_function(lambda _, x: x * 2 if condition(x.shape[0]) else x * 3)


def test_a_branch_that_changes_no_result_is_none():
    compile_function(lambda _, x: x.t().reshape(-1)).verify()
    compile_function(lambda _, x: x.t().reshape(-1) + torch.rand(1))


class BranchesOnTwoSizes(nn.Module):
    def forward(self, x, y):
        return x.sum() - y.sum() if x.shape[0] < y.shape[0] else x.sum() + y.sum()


def test_dimensions_of_one_name_do_not_differ():
    module, examples = BranchesOnTwoSizes(), (torch.rand(3), torch.rand(3))
    model = trtforge.compile(module, example_inputs=examples, dims={"batch": (1, 2, 8)})
    with pytest.raises(trtforge.InputError, match="batch"):
        model(torch.rand(2), torch.rand(3))
    with pytest.raises(trtforge.ConversionError, match="one name"):
        trtforge.compile(
            module, example_inputs=examples, shapes=dict.fromkeys("xy", ([1], [2], [8]))
        )


ONE = torch.ones(1)


def assign(name, value):
    return lambda module, x: setattr(module, name, value(module, x))


@pytest.mark.parametrize(
    "change",
    [
        lambda module, x: module.calls.data.add_(1),
        assign("calls", lambda module, x: module.calls + x.sum()),
        lambda module, x: setattr(module.plain, "data", module.plain * 2),
    ],
)
def test_a_tensor_that_changes_is_state(change):
    module = Function(lambda module, x: (change(module, x), x + module.calls + module.plain)[1])
    module.plain, inputs = torch.ones(1), torch.rand(3, 3, 2)
    model = trtforge.compile(module, example_inputs=inputs[0])
    assert (module.calls.item(), module.plain.item()) == (0, 1)
    expected = [*map(module, inputs)]
    for _ in range(2):
        torch.testing.assert_close([*map(model, inputs)], expected)
        model.reset()
    model.verify()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("calls", assign("calls", lambda module, x: module.calls + x)),
        ("count", assign("count", lambda module, x: module.count + 1)),
        ("new", assign("new", lambda module, x: x)),
        ("history", lambda module, x: module.history.append(x)),
        ("memo.first", lambda module, x: module.memo.setdefault("first", x.mean() * 2)),
        ("memo.noise", lambda module, x: module.memo.setdefault("noise", torch.rand(1))),
        ("memo.0", lambda module, x: module.memo.setdefault(len(module.memo), torch.ones(1))),
        ("memo.seen", lambda module, x: x.mul_(2) if module.memo else module.memo.update(seen=ONE)),
    ],
)
def test_a_module_with_other_state_is_an_error_and_stays_as_it_was(name, change):
    module = Function(lambda module, x: (change(module, x), x + module.calls + module.plain)[1])
    module.plain, module.count, module.history, module.memo = torch.ones(1), 0, [], {}
    with pytest.raises(trtforge.ConversionError, match=f"changes `{name}`"):
        trtforge.compile(module, example_inputs=torch.rand(3, 2))
    state = module.calls.item(), module.plain.item(), module.count, module.history
    assert state == (0, 1, 0, []) and not module.memo and not hasattr(module, "new")


def test_a_memo_of_weights_is_no_state():
    module = Function(lambda module, x: x + module.memo.setdefault("bias", module.calls + 1))
    module.memo = {}
    trtforge.compile(module, example_inputs=torch.rand(3, 2)).verify()
    assert not module.memo


def test_what_pytorch_itself_assigns_is_no_state():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.linear = nn.LSTM(4, 4), nn.utils.weight_norm(nn.Linear(4, 4))

        def forward(self, x):
            y = self.linear(self.lstm(x)[0])
            return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))

    trtforge.compile(Recurrent(), example_inputs=torch.rand(3, 1, 4)).verify()


def test_a_complex_result_comes_back_complex():
    model, x = compile_function(lambda _, x: torch.fft.fft(x)), torch.rand(5, 2)
    torch.testing.assert_close(model(x), torch.fft.fft(x))
    model.verify()


def test_a_data_loader_calibrates():
    module = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    loader = torch.utils.data.DataLoader(torch.randn(64, 32), batch_size=8)
    options = {"dims": {"batch": (1, 4, 8)}, "precision": "int8", "calibrate": loader}
    model = trtforge.compile(module, example_inputs=torch.randn(2, 32), **options)
    assert list(model.precision["quantization"]["flops"]) == ["int8"]
    model.verify()


def test_bfloat16_goes_in_and_comes_out():
    module, x = nn.Linear(8, 8).bfloat16(), torch.rand(2, 8).bfloat16()
    torch.testing.assert_close(
        trtforge.compile(module, example_inputs=x)(x), module(x), atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"example_inputs": None}, "needs example_inputs"),
        ({"dims": {"tokens": 3}}, "`tokens` needs both"),
        ({"shapes": {"x": (1, 4)}}, "no input `x`; it has input"),
    ],
)
def test_a_wrong_argument_is_named(options, words):
    with pytest.raises(trtforge.OptionError, match=words):
        trtforge.compile(nn.Linear(4, 4), **{"example_inputs": torch.rand(2, 4), **options})

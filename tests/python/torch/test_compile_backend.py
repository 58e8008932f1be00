"""`torch.compile(backend="trtforge")`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from trtforge import _fx_segments

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Each model that the backend compiles."""
    made, compiled = [], _fx_segments.compiled
    monkeypatch.setattr(_fx_segments, "compiled", lambda x: made.append(compiled(x)) or made[-1])
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield made


def notices(caplog):
    return [x.getMessage() for x in caplog.records if "leaves this to PyTorch" in x.getMessage()]


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.ReLU(True)) for _ in range(3))

    def forward(self, x):
        y = self.parts[1](twice(self.parts[0](x))).t()
        return self.parts[2](torch.special.bessel_j0(y).t().view(-1).view(x.shape[0], 4))


def test_what_does_not_convert_stays_with_one_notice(models, caplog):
    module, x = Mixed(), torch.randn(3, 4)
    compiled = torch.compile(module, backend="trtforge")
    for _ in range(2):
        assert_close(compiled(x), module(x))
    [notice] = notices(caplog)
    assert "tests::twice" in notice and "bessel_j0: PyTorch cannot export" in notice
    assert sum(bool(model._sessions) for model in models) == 3


def test_a_node_that_does_not_trace_is_tried_once(monkeypatch, caplog):
    compiled = torch.compile(lambda x: torch.relu(x.sin().cos()), backend="trtforge")
    fill = _fx_segments._filled

    def fail_in_the_exporter(*args):
        assert not torch.compiler.is_exporting(), "no trace"
        return fill(*args)

    monkeypatch.setattr(_fx_segments, "_filled", fail_in_the_exporter)
    for x in torch.randn(3, 4):
        assert_close(compiled(x.clone()), torch.relu(x.sin().cos()))
    assert len(notices(caplog)) == 1 and "no trace" in notices(caplog)[0]


def test_sizes_share_a_model_and_options_reach_it(models):
    module = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    compiled = torch.compile(
        module, backend="trtforge", dynamic=True, options={"precision": "fp16"}
    )
    for rows, count in [(5, 1), (2, 1), (10, 1), (11, 2), (4, 2)]:
        x = torch.randn(rows, 8)
        assert_close(compiled(x), module(x), atol=1e-2, rtol=0)
        assert len(models) == count
    assert models[0].precision["measured"]
    with pytest.raises(Exception, match="takes no `dims`"):
        torch.compile(module, backend="trtforge", options={"dims": {"batch": 2}})(x)


def test_each_module_has_its_own_weights_as_they_are_now(models):
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4)
    call = torch.compile(lambda module, x: module(x).tanh(), backend="trtforge")
    changes = [lambda: first.bias[1].add_(1), lambda: first.weight.data.mul_(2), lambda: None]
    for change in changes[::-1]:
        change()
        for module in (first, second):
            assert_close(call(module, x), module(x).tanh())
    assert len(models) == 4


def write_around(x, cache):
    y = (x * 2).sin()
    row = y[0]
    cache[1] = twice(y).cos().sum(0)
    row.mul_(3)
    return (y + 1).exp(), cache[0], x.add_(1).tanh()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_and_views_keep_their_effects(models, mode):
    with mode():
        given = torch.randn(2, 3), torch.randn(2, 3)
        own = copy.deepcopy(given)
        results = torch.compile(write_around, backend="trtforge")(*given)
        assert_close((results, given), (write_around(*own), own))
        assert results[1].data_ptr() == given[1].data_ptr() and models


def test_training_stays_in_pytorch(caplog):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    twin, x = copy.deepcopy(module), torch.randn(6, 4)
    compiled = torch.compile(module, backend="trtforge")
    for has_gradients in (False, True):
        results = []
        for each in (compiled, twin):
            torch.manual_seed(1)
            with torch.set_grad_enabled(has_gradients):
                results.append(each(x))
        assert_close(*results)
        assert_close(module.state_dict(), twin.state_dict())
    results[0].backward(torch.ones(6, 2))
    assert module[0].weight.grad.any() and "no gradients" in notices(caplog)[-1]

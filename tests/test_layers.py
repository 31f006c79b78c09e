"""Each faster layer against the plain computation."""

import copy

import pytest
import torch
from torch import nn

from model.ops import cpu_layers, winograd


def assert_same_layer(plain, x, kind):
    fast = copy.deepcopy(plain)
    cpu_layers.use_fast_cpu_layers(fast)
    assert type(fast) is kind
    found, expected = fast(x), plain.double()(x.double())
    pairs = [(found, expected)]
    if found.requires_grad:
        grad, inputs = torch.randn_like(found), [x] if x.requires_grad else []
        pairs += zip(
            torch.autograd.grad(found, [*inputs, *fast.parameters()], grad),
            torch.autograd.grad(expected, [*inputs, *plain.parameters()], grad.double()),
            strict=True,
        )
    for ours, reference in pairs:
        assert ours.shape == reference.shape
        assert (ours - reference).norm() <= 1e-4 * reference.norm()
    return found


@pytest.mark.skipif(winograd.min_channels() > 128, reason="Winograd is not used on this CPU")
@pytest.mark.parametrize("shape", [(1, 37, 50), (2, 32, 32), (1, 1, 1003), (1, 101, 103)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("bias", [True, False])
def test_winograd(shape, layout, bias):
    x = torch.randn(shape[0], 128, *shape[1:]).to(memory_format=layout).requires_grad_()
    conv = nn.Conv2d(128, 24, 3, padding=1, bias=bias).to(memory_format=layout)
    assert "Winograd" in assert_same_layer(conv, x, cpu_layers.WinogradConv2d).grad_fn.name()


@pytest.mark.parametrize("options", [{"stride": 2}, {"groups": 2}, {"padding_mode": "reflect"}])
def test_other_convolutions_are_left_alone(options):
    assert_same_layer(nn.Conv2d(4, 4, 3, padding=1, **options), torch.randn(1, 4, 9, 9), nn.Conv2d)


@pytest.mark.parametrize("size", [(6, 8), (7, 9), (2, 3)])
def test_pooling(size):
    assert_same_layer(nn.MaxPool2d(2), torch.randn(2, 3, *size), cpu_layers.IndexFreeMaxPool2d)


def test_linear():
    x = torch.randn(5, 4096, requires_grad=True)
    assert_same_layer(nn.Linear(4096, 7), x, cpu_layers.TransposedLinear)

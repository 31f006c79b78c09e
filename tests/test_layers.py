"""Each faster layer against the plain computation."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import timm
import torch
from helpers import ROOT
from torch import nn

from config import Recipe
from model.ops import convolution, cpu, layers
from utils.optimizers import in_memory_order, make_optimizer


def assert_same_layer(plain, x, kind, touched=1.0):
    fast = copy.deepcopy(plain)
    layers.use_fast_layers(fast)
    assert any(type(layer) is kind for layer in fast.modules())
    found, expected = fast(x), plain.double()(x.double())
    pairs = [(found, expected)]
    if found.requires_grad:
        grad, inputs = torch.randn_like(found), [x] if x.requires_grad else []
        grad *= torch.rand_like(found[:, :1]) <= touched
        pairs += zip(
            torch.autograd.grad(found, [*inputs, *fast.parameters()], grad),
            torch.autograd.grad(expected, [*inputs, *plain.parameters()], grad.double()),
            strict=True,
        )
    for ours, reference in pairs:
        assert ours.shape == reference.shape
        assert (ours - reference).norm() <= 1e-4 * reference.norm()
    return fast


@pytest.mark.skipif(not cpu.available(), reason="the kernels are not used on this CPU")
@pytest.mark.parametrize(
    "shape", [(1, 37, 50), (9, 32, 32), (3, 9, 11), (1, 1, 4003), (2, 91, 103)]
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("bias", "outputs"), [(True, 96), (False, 160), (True, 21)])
def test_winograd(shape, layout, bias, outputs):
    x = torch.randn(shape[0], 128, *shape[1:]).to(memory_format=layout).requires_grad_()
    assert convolution.suits_winograd(x)
    assert_same_layer(nn.Conv2d(128, outputs, 3, padding=1, bias=bias), x, layers.FastConv2d)


def test_a_large_weights_gradient_comes_in_blocks():
    x = torch.randn(1, 288, 66, 70)
    assert_same_layer(nn.Conv2d(288, 352, 3, padding=1), x, layers.FastConv2d)


def assert_close_under_autocast(plain, x):
    """Whichever type a layer picks, it is as close as bf16 is."""
    layers.use_fast_layers(fast := copy.deepcopy(plain))
    with torch.autocast("cpu", torch.bfloat16):
        found = fast(x.bfloat16())
    results = [
        (y, *torch.autograd.grad(y.float().square().sum(), [x, *network.parameters()]))
        for network, y in ((fast, found), (plain, plain(x)))
    ]
    for ours, reference in zip(*results, strict=True):
        assert (ours - reference).norm() <= 0.02 * reference.norm()


@pytest.mark.parametrize(("channels", "side"), [(64, 40), (128, 8), (128, 40)])
@pytest.mark.parametrize("dilation", [1, 2])
def test_under_autocast(channels, side, dilation):
    plain = nn.Sequential(*(nn.Conv2d(channels, channels, 3, 1, d, d) for d in (dilation, 1)))
    assert_close_under_autocast(plain, torch.randn(1, channels, side, side, requires_grad=True))


def test_a_backward_pass_inside_autocast():
    layers.use_fast_layers(conv := nn.Conv2d(128, 128, 3, padding=1))
    x = torch.randn(1, 128, 40, 40, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        conv(x)[0, :, 5, 5].sum().backward()
    torch.testing.assert_close(x.grad[0, :, 4:7, 4:7], conv.weight.sum(0), atol=0.02, rtol=0.02)


@pytest.mark.skipif(not cpu.available(), reason="the kernels are not used on this CPU")
def test_the_kernels_of_the_other_vector_width():
    """Each CPU uses one, but can run either. Both widths' kernels share a folder on disk."""
    arguments = ["-q", __file__, "-k", "winograd or blocks or dilation or pooling"]
    program = f"import pytest, model.ops.cpu; model.ops.cpu.LANES = {48 - cpu.LANES}; "
    program += f"raise SystemExit(pytest.main({arguments}))"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize(("kernel", "groups"), [(3, 1), (7, 1), (5, 64)])
@pytest.mark.parametrize("size", [(1, 1), (5, 1), (1, 5), (2, 2)])
def test_a_strided_layer_on_a_thin_map_under_autocast(kernel, groups, size):
    plain = nn.Conv2d(64, 64, kernel, 2, kernel // 2, groups=groups)
    assert_close_under_autocast(plain, torch.randn(3, 64, *size, requires_grad=True))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("side", [19, 64])
@pytest.mark.parametrize("dilation", [1, 2, 6])
def test_dilation_and_a_folded_relu(request, threads, side, dilation):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    plain = nn.Sequential(nn.Conv2d(32, 32, 3, 1, dilation, dilation), nn.ReLU(inplace=True))
    x = torch.randn(2, 32, side, side + 2, requires_grad=True)
    assert_same_layer(plain, x, layers.FoldableReLU)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("touched", "sparse"), [(0, True), (0.05, True), (0.5, False)])
def test_a_gradient_at_few_cells(monkeypatch, layout, touched, sparse):
    calls, gradients = [], convolution._sparse_gradients
    monkeypatch.setattr(
        convolution, "_sparse_gradients", lambda *a: calls.append(1) or gradients(*a)
    )
    x = torch.randn(3, 5, 23, 31).to(memory_format=layout).requires_grad_()
    assert_same_layer(nn.Conv2d(5, 7, 3, padding=1), x, layers.FastConv2d, touched)
    assert bool(calls) == sparse


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"stride": (1, 2)}, {"padding": "same"}, {"padding_mode": "reflect"}],
)
def test_other_convolutions(options, groups):
    conv = nn.Conv2d(4, 4, 3, groups=groups, **{"padding": 1} | options)
    assert_same_layer(conv, torch.randn(1, 4, 9, 9), layers.FastConv2d)


@pytest.mark.parametrize(("kernel", "pad"), [(3, 1), (3, 0), (5, 2), (7, 3), ((2, 3), 4)])
@pytest.mark.parametrize(("stride", "bias"), [(1, True), (2, False), (3, True)])
@pytest.mark.parametrize("shape", [(1, 72, 9, 14), (3, 5, 4, 3)])
def test_depthwise(kernel, pad, stride, bias, shape):
    conv = nn.Conv2d(shape[1], shape[1], kernel, stride, pad, groups=shape[1], bias=bias)
    x = torch.randn(shape, requires_grad=True)
    assert_close_under_autocast(conv, x)
    assert_same_layer(conv, x, layers.FastConv2d)


def randomised(block):
    for layer in block.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return block


@pytest.mark.parametrize(("training", "side"), [(False, 4), (False, 40), (True, 10)])
@pytest.mark.parametrize(
    ("name", "block", "channels", "kind"),
    [
        ("resnet18", "layer2.0", 64, layers.FoldableBatchNorm2d),
        ("resnet26d", "layer2.0", 256, layers.FoldableBatchNorm2d),
        ("mobilenetv3_large_100", "blocks.2.0", 24, layers.FoldableBatchNormAct2d),
    ],
)
def test_folded_batch_norm(name, block, channels, kind, training, side):
    plain = randomised(timm.create_model(name).get_submodule(block)).train(training)
    assert_same_layer(plain, torch.randn(2, channels, side, side + 2, requires_grad=True), kind)


@pytest.mark.parametrize("changed", ["conv1", "bn1"])
def test_folding_follows_a_replaced_layer(changed):
    plain = randomised(timm.create_model("resnet18").layer1[0]).eval()
    fast, x = copy.deepcopy(plain), torch.randn(1, 64, 6, 6)
    layers.use_fast_layers(fast)
    new = nn.Conv2d(64, 64, 1) if changed == "conv1" else nn.GroupNorm(2, 64)
    setattr(plain, changed, new)
    setattr(fast, changed, new)
    torch.testing.assert_close(fast(x), plain(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("size", [(6, 8), (7, 9), (2, 3)])
def test_pooling(size, ceil_mode):
    pool = nn.MaxPool2d(2, ceil_mode=ceil_mode)
    assert_same_layer(pool, torch.randn(2, 32, *size), layers.IndexFreeMaxPool2d)


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize(("rows", "outputs"), [(0, 7), (1, 7), (5, 1), (37, 70)])
def test_linear(monkeypatch, avx512, rows, outputs):
    monkeypatch.setattr(cpu, "AVX512", avx512)
    x = torch.randn(4096, rows).T.requires_grad_()
    assert_same_layer(nn.Linear(4096, outputs), x, layers.FastLinear)


def test_linear_under_autocast():
    assert_close_under_autocast(nn.Linear(4096, 700), torch.randn(9, 4096, requires_grad=True))


@pytest.mark.parametrize("adam", [False, True])
def test_an_update_in_memory_order(adam):
    plain = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 4, 1))
    fast = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    first, second = (make_optimizer(net, Recipe(use_adam=adam)) for net in (plain, fast))
    for x in torch.randn(3, 1, 3, 7, 7):
        for network in (plain, fast):
            network(x).square().sum().backward()
        first.step()
        with in_memory_order(second):
            assert all(weight.grad.is_contiguous() for weight in fast.parameters())
            second.step()
    torch.testing.assert_close(fast.state_dict(), plain.state_dict())
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"])
    assert fast[0].weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("channels", [32, 128])
def test_the_wrong_number_of_channels_is_an_error(channels):
    layers.use_fast_layers(conv := nn.Conv2d(64, 64, 3, padding=1))
    with pytest.raises(RuntimeError, match="channels"):
        conv(torch.randn(1, channels, 20, 20))

"""RoI pooling, RoIAlign and NMS against torchvision: on the CPU, and the kernels themselves."""

import math
import shutil
from importlib.util import find_spec

import pytest
import torch
import torchvision
from cuda_on_host import KERNELS, build_launcher
from helpers import needs_gpu, random_boxes, require

from model.ops import cpu, cuda
from model.ops.nms import batched_nms
from model.ops.roi import roi_pool
from model.ops.roi_align import roi_align, roi_levels

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(scope="session")
def host_launcher(tmp_path_factory):
    require(shutil.which("g++"), "g++")
    return build_launcher(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(params=["cpu", "plain", "host", pytest.param("gpu", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(cpu, "available", lambda: False)
    if request.param == "host":
        monkeypatch.setattr(cuda, "has_kernels", lambda device: True)
        monkeypatch.setattr(cuda, "launch", request.getfixturevalue("host_launcher"))
    if request.param == "gpu":
        assert cuda.has_kernels(torch.device("cuda", 0))
        return "cuda"
    return "cpu"


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90])
@pytest.mark.parametrize("source", cuda.SOURCES)
def test_nvrtc_compiles_every_kernel(source, architecture):
    require(find_spec("cupy"), "cupy")
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(cuda.read_source(source), source, [], [])
    try:
        nvrtc.compileProgram(program, [*cuda.COMPILE_OPTIONS, f"-arch=sm_{architecture}"])
    finally:
        assert nvrtc.getProgramLog(program).strip("\0 \n") == ""
    binary = nvrtc.getCUBIN(program)
    assert all(name.encode() in binary for name in KERNELS[source])


def survivors(device, boxes, scores, *arguments):
    kept, valid = batched_nms(boxes.to(device), scores.to(device), *arguments)
    return [row[real].tolist() for row, real in zip(kept.cpu(), valid.cpu(), strict=True)]


@pytest.mark.parametrize("count", [1, 2, 63, 64, 65, 129, 700])
@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.7])
def test_nms_matches_torchvision(device, count, threshold):
    boxes, scores = random_boxes(3, count), torch.randn(3, count)
    expected = [torchvision.ops.nms(boxes[i], scores[i], threshold).tolist() for i in range(3)]
    assert survivors(device, boxes, scores, threshold, count) == expected


@pytest.mark.parametrize("limit", [1, 10, 64, 600])
def test_nms_stops_at_the_limit(device, limit):
    boxes, scores = random_boxes(2, 1200), torch.randperm(2400).view(2, -1).float()
    expected = [torchvision.ops.nms(boxes[i], scores[i], 0.7)[:limit].tolist() for i in range(2)]
    assert survivors(device, boxes, scores, 0.7, limit) == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_nms_keeps_the_earlier_of_equal_scores(device, dtype):
    boxes, scores = random_boxes(2, 200).to(dtype), torch.randint(3, (2, 200)).to(dtype)
    distinct = scores.float() - torch.arange(200) / 1000
    expected = [torchvision.ops.nms(boxes[i].float(), distinct[i], 0.5).tolist() for i in range(2)]
    assert survivors(device, boxes, scores, 0.5, 200) == expected


def test_nms_at_exactly_the_threshold_and_on_degenerate_boxes(device):
    boxes = [[0, 0, 10, 10], [0, 0, 10, 5], [3, 3, 3, 3], [3, 3, 3, 3], [7, 7, 8, 8], [7, 7, 8, 8]]
    scores = torch.arange(6.0, 0, -1)[None]
    assert survivors(device, torch.tensor([boxes]).float(), scores, 0.5, 6) == [[0, 1, 2, 3, 4]]


def test_nms_never_keeps_padding(device):
    boxes = torch.tensor([[0.0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]]).expand(2, 3, 4)
    scores = torch.tensor([[-math.inf, 0.1, math.nan], [-math.inf] * 3])
    assert survivors(device, boxes, scores, 0.5, 3) == [[1], []]


@pytest.mark.parametrize(("groups", "count"), [(2, 0), (0, 5)])
def test_nms_of_nothing(device, groups, count):
    boxes, scores = torch.zeros(groups, count, 4), torch.zeros(groups, count)
    assert survivors(device, boxes, scores, 0.5, 9) == [[]] * groups


def assert_pools_like_torchvision(device, features, rois, size=7):
    ours = features.to(device, copy=True).requires_grad_()
    theirs = features.float().clone().requires_grad_()
    pooled = roi_pool(ours, rois.to(device), size, 1 / 16)
    expected = torchvision.ops.roi_pool(theirs, list(rois), size, 1 / 16)
    assert pooled.dtype == features.dtype
    assert torch.equal(pooled.float().cpu(), expected)

    # Small whole numbers add up exactly, in any order.
    grad = torch.randint(-3, 4, expected.shape).float()
    pooled.backward(grad.to(pooled))
    expected.backward(grad)
    assert torch.equal(ours.grad.cpu(), theirs.grad.to(features.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("channels", [1, 48, 131, 516])
def test_roi_pool_matches_torchvision(device, dtype, layout, channels):
    features = torch.randn(2, channels, 13, 19).to(dtype, memory_format=layout)
    assert_pools_like_torchvision(device, features, random_boxes(2, 5, largest=1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_roi_pool_on_awkward_boxes_and_tied_features(device, dtype):
    rois = [
        [-500, -500, -100, -100],  # outside the map
        [400, 10, 900, 100],
        [-50, -70, 600, 500],  # around it
        [33, 33, 34, 34],  # one pixel
        [0, 0, 0, 0],  # padding
        [8, 8, 40, 40],  # corners that round from exactly a half
        [100, 100, 20, 20],  # inverted
    ]
    features = torch.randint(-2, 1, (1, 16, 13, 19)).to(dtype)
    assert_pools_like_torchvision(device, features, torch.tensor([rois]).float())


def test_roi_pool_without_atomic_sums(device):
    torch.use_deterministic_algorithms(True)
    rois = random_boxes(2, 9, width=400, largest=1)
    assert_pools_like_torchvision(device, torch.randn(2, 16, 13, 19), rois)


def test_roi_pool_on_lengths_where_float_rounding_decides_a_bin(device):
    rois = torch.tensor([[[0, 0, 16.0 * (cells - 1), 16] for cells in (57, 114, 121)]])
    rising = torch.arange(130.0).expand(1, 16, 2, 130)
    assert_pools_like_torchvision(device, rising, rois)


def test_roi_pool_orders_the_smallest_half_precision_values(device):
    features = (torch.randn(1, 4, 13, 19) * 3e-5).half()
    assert_pools_like_torchvision(device, features, random_boxes(1, 3), size=2)


def test_roi_pool_of_no_boxes(device):
    features = torch.randn(2, 16, 5, 5, device=device, requires_grad=True)
    pooled = roi_pool(features, torch.zeros(2, 0, 4, device=device), 7, 1 / 16)
    pooled.sum().backward()
    assert pooled.shape == (0, 16, 7, 7)
    assert not features.grad.any()


def assert_aligns_like(reference, device, maps, rois, size, scale, aligned):
    ours = [x.to(device, copy=True).requires_grad_() for x in maps]
    theirs = [x.float().clone().requires_grad_() for x in maps]
    pooled, expected = roi_align(ours, rois.to(device), size, scale, aligned), reference(theirs)
    assert pooled.dtype == maps[0].dtype
    grad = torch.randn(expected.shape).to(pooled.dtype)
    pooled.backward(grad.to(device))
    expected.backward(grad.float())
    tolerance = {"atol": 1e-4, "rtol": max(torch.finfo(pooled.dtype).eps, 1e-4)}
    torch.testing.assert_close(pooled.float().cpu(), expected, **tolerance)
    for x, y in zip(ours, theirs, strict=True):
        torch.testing.assert_close(x.grad.float().cpu(), y.grad, **tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "levels"), [(1, 4), (67, 2), (260, 3)])
def test_roi_align_matches_torchvisions_multi_scale_one(device, dtype, layout, channels, levels):
    shapes = [(2, channels, 128 >> level, 160 >> level) for level in range(levels)]
    maps = [torch.randn(shape).to(dtype, memory_format=layout) for shape in shapes]
    sides = torch.tensor([20, 111.9, 112, 200, 224, 447, 448, 500])[:, None]
    corners = torch.rand(2, 8, 2).mul(12).floor()
    rois = torch.cat([corners, corners + sides], -1)
    assert roi_levels(rois, 1 / 4, 4)[0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]

    def reference(maps):
        pooler = torchvision.ops.MultiScaleRoIAlign(list("abcd"), 3, 2)
        return pooler(dict(zip("abcd", maps, strict=False)), list(rois), [(512, 640)] * 2)

    assert_aligns_like(reference, device, maps, rois, 3, 1 / 4, aligned=False)


@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align_on_awkward_boxes(device, aligned):
    awkward = [
        [-500, -500, -100, -100],
        [250, 10, 900, 100],
        [-50, -70, 600, 500],
        [33, 33, 34, 34],
    ]
    rois = torch.cat([torch.tensor([[*awkward, [0, 0, 0, 0]]]), random_boxes(1, 6)], 1)

    def reference(maps):
        return torchvision.ops.roi_align(maps[0], list(rois), 5, 1 / 14, 2, aligned)

    assert_aligns_like(reference, device, [torch.randn(1, 8, 13, 19)], rois, 5, 1 / 14, aligned)


def test_roi_align_of_no_boxes(device):
    features = torch.randn(2, 3, 5, 5, device=device, requires_grad=True)
    pooled = roi_align([features], torch.zeros(2, 0, 4, device=device), 7, 1 / 16)
    pooled.sum().backward()
    assert pooled.shape == (0, 3, 7, 7)
    assert not features.grad.any()

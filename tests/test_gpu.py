"""What only a real GPU can show."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torchvision
from helpers import (
    ROOT,
    assert_has_detections,
    needs_gpu,
    preset_model,
    random_batch,
    random_boxes,
    random_sample,
    small_model,
)

from config import PRESETS, Recipe
from model import load_model, matching
from model.ops import cuda
from model.ops.graphs import detection_replayer
from model.ops.nms import batched_nms
from model.ops.roi import roi_pool
from trainer import FasterRCNNTrainer
from utils.optimizers import set_learning_rate
from utils.structures import Detections


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    cuda._modules.cache_clear()
    yield
    cuda._modules.cache_clear()


@pytest.fixture
def exact_fp32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def test_cuda_without_cupy_says_so_once(no_cupy, caplog):
    assert not cuda.has_kernels(torch.device("cpu"))
    assert not caplog.records
    assert not any(cuda.has_kernels(torch.device("cuda", 0)) for _ in range(2))
    assert ["torchvision.ops" in message for message in caplog.messages] == [True]


@needs_gpu
def test_training_and_prediction_work_without_cupy(no_cupy):
    model = small_model().cuda()
    trainer = FasterRCNNTrainer(model)
    for _ in range(3):
        assert trainer.train_step(random_batch()).losses["total_loss"].isfinite()
    assert len(model.predict(random_sample().image, 0)[0].boxes)


@needs_gpu
def test_nms_at_training_size():
    boxes, scores = random_boxes(2, 12000, largest=0.3), torch.randperm(24000).view(2, -1).float()
    kept, valid = batched_nms(boxes.cuda(), scores.cuda(), 0.7, 2000)
    assert valid.all()
    for i in range(2):
        assert torch.equal(kept[i].cpu(), torchvision.ops.nms(boxes[i], scores[i], 0.7)[:2000])


@needs_gpu
def test_kernels_follow_the_current_stream():
    features, rois = torch.zeros(1, 8, 13, 19, device="cuda"), random_boxes(1, 9).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would run before the fill
        assert (roi_pool(features.fill_(1), rois, 2, 1 / 16) == 1).all()


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("adam", [False, True])
def test_a_step_never_waits_for_the_gpu(precision, adam):
    trainer = FasterRCNNTrainer(small_model().cuda(), Recipe(use_adam=adam), precision)
    batch = random_batch().to(trainer.device)
    trainer.train_step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        report = trainer.train_step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.losses["total_loss"].isfinite()


@needs_gpu
@pytest.mark.parametrize("preset", PRESETS)
def test_the_gpu_detects_what_the_cpu_does(exact_fp32, preset):
    model = preset_model(preset, min_size=96, min_proposal_size=0, test_proposals=30)
    image = random_sample().image
    model.feature_cache.built_frozen = False  # which would round the CPU's maps
    (expected,) = model.predict(image, 0.05, "fp32")
    (found,) = model.cuda().predict(image, 0.05, "fp32")
    assert_has_detections(found, Detections(*(column[:5] for column in expected)))


@needs_gpu
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "switches", [{}, {"box_loss": "giou", "soft_nms": True, "flip_test": True}]
)
def test_every_preset_is_replayed(monkeypatch, preset, switches):
    monkeypatch.setenv("FRCNN_CUDA_GRAPHS", "1")
    model = preset_model(preset, min_size=96, rois=16, detections=20, **switches).cuda()
    trainer, image = FasterRCNNTrainer(model, Recipe(lr=1e-5, average=0.1)), random_sample().image
    assert all(trainer.train_step(random_batch()).losses["total_loss"] > 0 for _ in range(5))
    found = model.predict([image] * 5, 0)
    assert trainer.replayer.graphs
    assert detection_replayer(model).graphs
    torch.testing.assert_close(found[-1], found[0], atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize("adam", [False, True])
def test_replayed_steps_learn_what_plain_ones_do(exact_fp32, monkeypatch, adam):
    def fixed_keys(labels, dtype):
        return (torch.arange(labels.shape[1], device="cuda") * 0.618 % 1).expand_as(labels)

    monkeypatch.setattr(matching.torch, "rand_like", fixed_keys)
    batches = [random_batch(width=width) for width in (128, 160) * 8]
    start = small_model().cuda()

    def train(graphs):
        monkeypatch.setenv("FRCNN_CUDA_GRAPHS", str(int(graphs)))
        trainer = FasterRCNNTrainer(copy.deepcopy(start), Recipe(use_adam=adam), "fp32")
        losses = []
        for step, batch in enumerate(batches):
            set_learning_rate(trainer.optimizer, 1e-5 / (1 + step))
            losses.append(trainer.train_step(batch).losses["total_loss"])
        assert len(trainer.replayer.graphs) == 2 * graphs
        return torch.stack(losses), trainer.model.head.top.fc7.weight - start.head.top.fc7.weight

    (losses, change), (plain_losses, plain_change) = train(True), train(False)
    torch.testing.assert_close(losses, plain_losses, rtol=2e-2, atol=0)
    assert (change - plain_change).norm() < 0.05 * plain_change.norm()


@needs_gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_replayed_steps_draw_new_samples(precision):
    trainer = FasterRCNNTrainer(small_model().cuda(), precision=precision)
    set_learning_rate(trainer.optimizer, 0)
    batch = random_batch()
    losses = [trainer.train_step(batch).losses["total_loss"] for _ in range(8)]
    assert trainer.replayer.graphs
    assert len(torch.stack(losses).unique()) == 8


@needs_gpu
def test_a_replaced_learning_rate_is_not_replayed():
    trainer, batch = FasterRCNNTrainer(small_model().cuda()), random_batch()
    for _ in range(6):
        trainer.train_step(batch)
    for group in trainer.optimizer.param_groups:
        group["lr"] = 0.0
    before = trainer.model.head.top.fc7.weight.clone()
    trainer.train_step(batch)
    assert torch.equal(trainer.model.head.top.fc7.weight, before)


@needs_gpu
def test_a_step_that_ends_an_accumulation_is_not_replayed():
    trainer, batch = FasterRCNNTrainer(small_model().cuda()), random_batch()
    for update in [True] * 6 + [False, True]:
        trainer.train_step(batch, update=update)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


@needs_gpu
def test_a_step_that_waits_for_the_gpu_is_not_recorded(caplog):
    trainer, seen = FasterRCNNTrainer(small_model().cuda()), []
    losses = trainer.model.losses
    trainer.model.losses = lambda batch: seen.append(batch.boxes.sum().item()) or losses(batch)
    for _ in range(6):
        trainer.train_step(random_batch())
    assert len(seen) == 6
    assert ["test_gpu.py" in message for message in caplog.messages] == [True]


@needs_gpu
def test_replayed_predictions_equal_plain_ones_on_any_thread():
    model = small_model().cuda().eval()
    images = [random_sample(width=width).image for width in (128, 160) * 12]
    plain = [copy.deepcopy(model).predict(image, 0.05)[0] for image in images]
    with ThreadPoolExecutor(4) as pool:
        replayed = list(pool.map(lambda image: model.predict(image, 0.05)[0], images))
    assert len(detection_replayer(model).graphs) == 2
    torch.testing.assert_close(replayed, plain, atol=0, rtol=0)


@needs_gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.head.score.bias.data[1].add_(2),
        lambda model: setattr(model.head, "score", torch.nn.Linear(256, 4).cuda()),
        lambda model: setattr(model, "config", replace(model.config, nms_thresh=0.9)),
        lambda model: model.extractor.register_forward_hook(lambda layer, x, y: [y[0].flip(-1)]),
    ],
)
def test_predictions_follow_a_change_to_the_model(change):
    model, image = small_model().cuda(), random_sample().image
    before = model.predict([image] * 6, 0.05)[-1]
    change(model)
    (after,), (expected,) = model.predict(image, 0.05), copy.deepcopy(model).predict(image, 0.05)
    torch.testing.assert_close(after, expected, atol=0, rtol=0)
    assert not torch.equal(after.scores, before.scores)


def test_training_needs_no_more_than_a_bare_gpu_machine_has(tiny_data):
    absent = ["fire", "visdom", "plotly", "imagesize", "google_crc32c", "faster_coco_eval"]
    code = (
        f"import sys; sys.path[0] = {str(ROOT)!r}; sys.modules.update(dict.fromkeys({absent}));"
        f"import train; train.train(data={str(tiny_data)!r}, model='demo', min_size=48, epoch=1,"
        "pretrained=False, visdom=False, out='run')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert load_model("run/best.pt").config.min_size == 48


@needs_gpu
@pytest.mark.parametrize("preset", ["demo", "fast"])
def test_deterministic_runs_repeat(tiny_data, preset):
    flags = {"data": str(tiny_data), "model": preset, "epoch": 2, "pretrained": False}
    for out in "ab":  # in processes of their own, as the setting is for a whole one
        call = f"train.train(**{flags}, out={out!r}, visdom=False, deterministic=True)"
        program = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import train; {call}"
        subprocess.run([sys.executable, "-c", program], check=True)
    weights = [load_model(f"{out}/last.pt").state_dict() for out in "ab"]
    torch.testing.assert_close(*weights, atol=0, rtol=0)

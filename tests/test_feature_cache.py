import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import preset_model, random_sample

from model import feature_cache
from utils.structures import make_batch

FROZEN = {"backbone": "vit_tiny_patch16_224", "pyramid_width": 16, "head_width": 16}


@pytest.fixture
def model():
    model = preset_model("dino", **FROZEN)
    model.runs = []
    model.extractor.register_forward_hook(lambda *_: model.runs.append(1))
    return model


def losses_of(model, batch):
    torch.manual_seed(1)
    return model.losses(batch).losses


def test_cached_and_uncached_steps_give_the_same_losses(model, tmp_path):
    a, b, c = random_sample(50, 70), random_sample(64, 40), random_sample(100, 100)
    batches = [make_batch(samples) for samples in ([a, b], [c, a], [b, c])]
    uncached = [losses_of(model, batch) for batch in batches]
    model.runs.clear()
    with model.feature_cache.kept_in(tmp_path, views=3):
        torch.testing.assert_close([losses_of(model, x) for x in batches], uncached, atol=0, rtol=0)
        assert not list(tmp_path.iterdir())  # so there is nothing to leave behind
    assert len(model.runs) == 3


def test_nothing_stale_is_served(model, tmp_path):
    batch = make_batch([random_sample()])
    with model.feature_cache.kept_in(tmp_path, views=9), torch.no_grad():
        model.extract(batch)
        batch.images[0, 1, 5, 7] += 1
        model.extract(batch)
        next(model.extractor.parameters()).add_(1)
        model.extract(batch)
        with torch.autocast("cpu"):
            model.extract(batch)
        model.extract(batch)
        assert len(model.runs) == 4
    model.extractor.requires_grad_(True)
    assert model.extract(batch)[0].requires_grad


@pytest.mark.parametrize("stored", [0, 1])
def test_training_goes_on_where_it_does_not_fit(model, tmp_path, monkeypatch, caplog, stored):
    batch = make_batch([random_sample(), random_sample(), random_sample()])
    expected, usage = losses_of(model, batch), shutil.disk_usage(tmp_path)
    rooms = iter([2**40] * stored + [feature_cache.SPARE_BYTES + 10] * 9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=next(rooms)))
    with model.feature_cache.kept_in(tmp_path, views=3):
        for _ in range(2):
            torch.testing.assert_close(losses_of(model, batch), expected, atol=0, rtol=0)
        assert len(model.feature_cache.store.places) == stored
    assert caplog.text.count("computed anew") == 1


def test_a_run_computes_each_view_once(frcnn, tiny_data, monkeypatch):
    written, write = [], feature_cache._Store.write
    monkeypatch.setattr(feature_cache._Store, "write", lambda *a: written.append(a[1]) or write(*a))
    flags = [f"--{name}={value}" for name, value in FROZEN.items()]
    flags += ["--min-size=64", "--pretrained=False", "--visdom=False", "--epoch=8", "--out=run"]
    assert frcnn("train", f"--data={tiny_data}", "--model=dino", *flags).code == 0
    assert len(written) == len(set(written)) <= 2 * (6 + 2 + 3)
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    scores = frcnn("eval", f"--data={tiny_data}", "--load-path=run/last.pt", "--json").out
    assert json.loads(scores)["ap"] == last["ap"]

"""What a stopped run has to remember, and what may differ when it goes on."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig, Recipe
from utils.flags import show_flag
from utils.messages import UserError, log

UNSCORED = -1.0  # below any mAP
SCHEDULE = {"epoch", "lr", "schedule", "lr_steps", "lr_decay", "warmup"}
FIXED = {
    *(field.name for group in (ModelConfig, Recipe) for field in fields(group)),
    *("model", "load_path", "pretrained", "metric", "test_num"),
} - SCHEDULE


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0  # those that are trained and scored
    best_map: float = UNSCORED
    best_epoch: int = 0
    stale: int = 0  # validations since the mAP last rose
    concluded: bool = False  # the report is written, and nothing has been trained since

    def is_best(self, val_map: float, epoch: int) -> bool:
        """Only validation may choose. Until it has, the best is the latest."""
        if val_map != UNSCORED:
            self.stale = 0 if val_map > self.best_map else self.stale + 1
        if val_map >= self.best_map:
            self.best_map, self.best_epoch = val_map, epoch
        return self.best_epoch == epoch


def resumed_settings(state: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The run's own settings, under those of the flags that may change."""
    before = state["settings"]
    changed = sorted(name for name, value in flags.items() if value != before.get(name))
    if refused := [name for name in changed if name in FIXED]:
        had, has = (" ".join(show_flag(n, s[n]) for n in refused) for s in (before, flags))
        raise UserError(
            f"cannot resume with {has}: the run has {had}. A new run may --load-path its last.pt"
        )
    if "epoch" in changed and flags["epoch"] <= (done := state["progress"]["epoch"]):
        raise UserError(f"cannot resume with --epoch={flags['epoch']}: the run has done {done}")
    for name in SCHEDULE.intersection(changed):
        log.info(f"From here on {show_flag(name, flags[name])}, not {before[name]}")
    stepped = "schedule" not in flags and {"lr_steps", "lr_decay"}.intersection(changed)
    return {**before, "out": None, **flags} | ({"schedule": "step"} if stepped else {})


def check_same(before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Facts are plain values, or else digests in bytes."""
    for name, fact in before.items():
        if now[name] != fact:
            detail = "differ" if isinstance(fact, bytes) else f"were {fact}, and are {now[name]}"
            raise UserError(f"cannot resume: the run's {name} {detail}")


def random_state(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def set_random_state(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if device.type == "cuda" and len(states) > 1:
        torch.cuda.set_rng_state(states[1], device)

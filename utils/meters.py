"""Running totals of training steps, and the bar that shows them. Adding never waits for a GPU."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from utils import ranks
from utils.messages import UserError
from utils.structures import LossReport

BAR = "{desc} {percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left{postfix}"
SHOW_SECONDS = 0.5  # reading the losses waits for the GPU, so the bar does so only this often


class StepMeter:
    def __init__(self) -> None:
        self.steps = 0
        self.totals: dict[str, float] = {}
        self.confusion: dict[str, Tensor] = {}
        self._unread: list[tuple[list[str], Tensor, Sequence[str]]] = []

    def add(self, report: LossReport, pictures: Sequence[str]) -> None:
        losses = torch.stack(list(report.losses.values()))
        self._unread.append((list(report.losses), losses, pictures))
        for stage, counts in report.confusion.items():
            self.confusion[stage] = counts + self.confusion.get(stage, 0)
        if losses.is_cpu:
            self._read()

    def _read(self) -> None:
        """A run whose loss is not finite stops here, before it is saved."""
        for names, losses, pictures in self._unread:
            if not (losses := losses.cpu()).isfinite().all():
                raise UserError(
                    f"the loss is no longer finite, on {', '.join(pictures)}; "
                    "lower --lr, or set --warmup=0.1"
                )
            for name, value in zip(names, losses.tolist(), strict=True):
                self.totals[name] = self.totals.get(name, 0) + value
            self.steps += 1
        self._unread.clear()

    def means(self) -> dict[str, float]:
        self._read()
        return {name: total / self.steps for name, total in self.totals.items()}

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return {"steps": self.steps, "totals": self.totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.totals = state["steps"], state["totals"]


class ProgressBar(tqdm):
    """An epoch's, counting the pictures of all ranks."""

    def __init__(self, title: str, pictures: int, share_done: float) -> None:
        super().__init__(
            desc=title,
            total=pictures,
            initial=round(share_done * pictures),
            unit=" images",
            bar_format=BAR,
            mininterval=0.5 if sys.stderr.isatty() else 10,
            disable=ranks.rank() > 0,
        )
        self.shown = 0.0

    def advance(self, pictures: int, meter: StepMeter) -> None:
        if time.monotonic() - self.shown > SHOW_SECONDS:
            self.shown = time.monotonic()
            # The total first, as a narrow terminal cuts off the end.
            losses = sorted(meter.means().items(), key=lambda item: item[0] != "total_loss")
            text = " ".join(f"{name.removesuffix('_loss')} {value:.3f}" for name, value in losses)
            self.set_postfix_str(text, refresh=False)
        self.update(min(pictures * ranks.world_size(), self.total - self.n))

"""Running totals of training steps, kept on the device so that adding one never waits for it."""

import math

import torch
from torch import Tensor

from utils.messages import UserError
from utils.structures import LossReport


class StepMeter:
    def __init__(self) -> None:
        self.steps = 0
        self.names: list[str] = []
        self.totals: Tensor | float = 0.0
        self.confusion: dict[str, Tensor] = {}

    def add(self, report: LossReport) -> None:
        self.steps += 1
        self.names = list(report.losses)
        self.totals = self.totals + torch.stack(list(report.losses.values()))
        for stage, counts in report.confusion.items():
            self.confusion[stage] = counts + self.confusion.get(stage, 0)

    def means(self) -> dict[str, float]:
        """Each loss's mean. A run that has diverged stops here, before it is saved."""
        values = (torch.as_tensor(self.totals) / self.steps).tolist()
        if not all(map(math.isfinite, values)):
            raise UserError("the loss is no longer finite; lower --lr, or set --warmup=0.1")
        return dict(zip(self.names, values, strict=True))

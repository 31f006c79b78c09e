"""A running mean of a model's weights, which scores better than the last step's (Polyak 1992)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


class WeightAverage:
    """Remembers about the latest `share` of the steps so far, so it suits a run of any length.

    With a share of 0 it keeps nothing, and the mean is the weights themselves.
    """

    def __init__(self, model: nn.Module, share: float) -> None:
        self.share, self.steps = share, 0
        self.weights = [p.detach() for p in model.parameters() if p.requires_grad and share]
        self.means = [weight.clone() for weight in self.weights]

    def update(self) -> None:
        if self.weights:
            torch._foreach_lerp_(self.means, self.weights, 1 / (1 + self.share * self.steps))
        self.steps += 1

    def state_dict(self) -> dict[str, Any]:
        """The weights themselves, as a checkpoint has their means."""
        return {"steps": self.steps, "weights": [w.to("cpu", copy=True) for w in self.weights]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """For a model that was loaded from that checkpoint."""
        self.steps = state["steps"]
        for mean, weight, own in zip(self.means, self.weights, state["weights"], strict=True):
            mean.copy_(weight)
            weight.copy_(own)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model has the mean weights inside the block, and its own again after it."""
        own = [weight.clone() for weight in self.weights]
        try:
            for weight, mean in zip(self.weights, self.means, strict=True):
                weight.copy_(mean)
            yield
        finally:
            for weight, value in zip(self.weights, own, strict=True):
                weight.copy_(value)

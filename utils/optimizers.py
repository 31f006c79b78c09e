"""The optimiser of a recipe, and its learning rate over time."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from config import Recipe

MOMENTUM = 0.9
SHARED_WARMUP = 0.02


def make_optimizer(model: nn.Module, recipe: Recipe) -> Optimizer:
    """Biases and normalisation scales learn at twice the rate, with no weight decay."""
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    device = trained[0][1].device
    kinds: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in trained:
        share = recipe.backbone_lr if name.startswith("extractor.") else 1
        kind = (share, recipe.weight_decay) if parameter.ndim > 1 else (2 * share, 0.0)
        kinds.setdefault(kind, []).append(parameter)
    groups = [
        {
            "params": parameters,
            "weight_decay": decay,
            "lr_factor": factor,
            # A tensor, so that a recorded CUDA graph sees it change.
            "lr": torch.tensor(recipe.lr * factor, device=device),
        }
        for (factor, decay), parameters in kinds.items()
    ]
    if recipe.use_adam:
        # A shape's first steps are plain ones, which PyTorch takes for a mistake.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        return AdamW(groups, fused=True, capturable=device.type == "cuda")

    sgd = SGD(groups, momentum=MOMENTUM, fused=True)
    # Fused SGD would leave these uninitialised if fp16's loss scaling skipped the first step.
    for _, parameter in trained:
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def learning_rate(recipe: Recipe, step: int, total_steps: int, processes: int = 1) -> float:
    """For the step that follows `step` finished ones.

    More processes take fewer steps, so each is longer: in proportion for SGD (Goyal et al. 2017),
    and by the root for Adam. That needs a warm-up.
    """
    warmup = recipe.warmup or SHARED_WARMUP * (processes > 1)
    rise = min((step + 1) / max(warmup * total_steps, 1), 1)
    rise *= math.sqrt(processes) if recipe.use_adam else processes
    if recipe.schedule == "cosine":
        return recipe.lr * rise * (1 + math.cos(math.pi * step / total_steps)) / 2
    drops = sum(step >= round(share * total_steps) for share in recipe.lr_steps)
    return recipe.lr * rise * recipe.lr_decay**drops


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(lr * group["lr_factor"])


@contextmanager
def in_memory_order(optimizer: Optimizer) -> Iterator[None]:
    """Channels-last weights look contiguous meanwhile, or a CPU's fused step copies each one."""
    trained = (p for g in optimizer.param_groups for p in g["params"] if p.grad is not None)
    dense = (p for p in trained if p.is_cpu and p.is_contiguous(memory_format=torch.channels_last))
    weights = [p for p in dense if not p.is_contiguous()]

    def turn(*order: int) -> None:
        for weight in weights:
            grad, weight.grad = weight.grad, None
            weight.data = weight.data.permute(order)
            weight.grad, state = grad.permute(order), optimizer.state[weight]
            state.update({name: x.permute(order) for name, x in state.items() if x.ndim == 4})

    turn(0, 2, 3, 1)
    try:
        yield
    finally:
        turn(0, 3, 1, 2)


def skip_unless_finite(optimizer: Optimizer) -> None:
    """Make the next step do nothing if a gradient is not finite, without waiting for a GPU.

    Each layer's bias sums all the gradient that passed through it, so the weights need no look.
    """
    grads = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    biases = [grad for grad in grads if grad.ndim == 1] or [grad.sum()[None] for grad in grads]
    # Fused optimisers read this, which is how GradScaler makes them skip a step.
    optimizer.found_inf = (~torch.cat(biases).isfinite().all()).float()  # type: ignore[attr-defined]

"""The optimiser of a recipe, and its learning rate over time."""

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from config import Recipe

MOMENTUM = 0.9
DECAY_AFTER = 10 / 14  # of the run: the paper's tenth epoch of 14


def make_optimizer(model: nn.Module, recipe: Recipe) -> Optimizer:
    """Biases learn at twice the rate, with no weight decay."""
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    device = trained[0][1].device
    groups = [
        {
            "params": [p for name, p in trained if name.endswith("bias") == is_bias],
            "weight_decay": decay,
            "lr_factor": factor,
            # A tensor, so that a recorded CUDA graph sees it change.
            "lr": torch.tensor(recipe.lr * factor, device=device),
        }
        for is_bias, factor, decay in ((False, 1, recipe.weight_decay), (True, 2, 0.0))
    ]
    if recipe.use_adam:
        return AdamW(groups, fused=True, capturable=device.type == "cuda")

    sgd = SGD(groups, momentum=MOMENTUM, fused=True)
    # Fused SGD would leave these uninitialised if fp16's loss scaling skipped the first step.
    for _, parameter in trained:
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def learning_rate(recipe: Recipe, step: int, total_steps: int) -> float:
    """For the step that follows `step` finished ones."""
    rise = min((step + 1) / max(recipe.warmup * total_steps, 1), 1)
    return recipe.lr * rise * (recipe.lr_decay if step >= round(DECAY_AFTER * total_steps) else 1)


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"].fill_(lr * group["lr_factor"])

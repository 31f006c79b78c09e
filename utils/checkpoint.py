"""The checkpoint file: tensors and plain values only, so that loading one never runs code."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from utils.files import atomic_write
from utils.messages import UserError, first_line

FORMAT_VERSION = 1


class Checkpoint(NamedTuple):
    config: dict[str, Any]  # the fields of ModelConfig
    label_names: list[str]
    weights: dict[str, Tensor]
    epoch: int


def save_checkpoint(checkpoint: Checkpoint, path: str | Path) -> None:
    try:
        with atomic_write(Path(path)) as file:
            torch.save({"format_version": FORMAT_VERSION, **checkpoint._asdict()}, file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError, raised while handling the real cause.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(f"{path}: cannot save the checkpoint: {first_line(cause)}") from None


def load_checkpoint(path: str | Path) -> Checkpoint:
    if not Path(path).is_file():
        raise UserError(f"{path}: no such checkpoint file; a run folder has best.pt and last.pt")
    refusal = UserError(f"{path}: not an frcnn checkpoint, or a damaged one")
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception:  # unpickling arbitrary bytes can raise anything
        raise refusal from None

    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise refusal
    if version > FORMAT_VERSION:
        raise UserError(f"{path}: has checkpoint format {version}; upgrade frcnn to read it")
    if not content.keys() >= set(Checkpoint._fields):
        raise refusal
    return Checkpoint(*(content[name] for name in Checkpoint._fields))

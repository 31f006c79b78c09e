"""The checkpoint file: tensors and plain values only, so that loading one never runs code."""

import argparse
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from utils.files import atomic_write
from utils.messages import UserError, first_line, is_out_of_memory

FORMAT_VERSION = 1

# Other programs save their best score as a NumPy scalar, and their flags as a Namespace.
_SCALAR = np.float64().__reduce__()[0]
PLAIN: list[Any] = [
    _SCALAR,
    (_SCALAR, "numpy.core.multiarray.scalar"),  # its name before NumPy 2
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
    argparse.Namespace,
]


class Checkpoint(NamedTuple):
    config: dict[str, Any]  # the fields of ModelConfig
    label_names: list[str]
    weights: dict[str, Tensor]
    epoch: int
    preset: str | None = None  # the --model that trained it, whose recipe fine-tuning takes
    thresholds: list[float] | None = None  # on each class's scores, chosen on validation
    training: dict[str, Any] | None = None  # what --resume needs besides


def save_checkpoint(checkpoint: Checkpoint, path: str | Path) -> None:
    # The sum of a tensor is quick, and is finite only if all its values are.
    if not all(tensor.sum().isfinite() for tensor in checkpoint.weights.values()):
        raise UserError(f"{path}: not saved, as some weights are no longer finite; lower --lr")
    try:
        with atomic_write(Path(path)) as file:
            torch.save({"format_version": FORMAT_VERSION, **checkpoint._asdict()}, file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError, raised while handling the real cause.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(f"{path}: cannot save the checkpoint: {first_line(cause)}") from None


def read_weights_file(path: str | Path, training: bool = False) -> Any:
    """Whatever `torch.save` wrote there, if that is only tensors and plain values, or else None."""
    if not Path(path).is_file():
        raise UserError(f"{path}: no such checkpoint file; a run folder has best.pt and last.pt")
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(PLAIN):
            # latin1 reads the bytes of Python 2's NumPy scalars.
            options: Any = {"map_location": "cpu", "weights_only": True, "encoding": "latin1"}
            # Mapped, so that predicting does not read an optimiser's state.
            content = torch.load(path, mmap=zipfile.is_zipfile(path), **options)
            if isinstance(content, dict) and "training" in content and not training:
                content["training"] = None
            return tree_map_only(Tensor, Tensor.clone, content)
    except Exception as error:  # unpickling arbitrary bytes can raise anything
        if isinstance(error, PermissionError) or is_out_of_memory(error):
            raise
        return None


def own_checkpoint(content: Any, path: str | Path) -> Checkpoint | None:
    """The checkpoint in a file's content, if this program wrote it."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(f"{path}: has checkpoint format {version}; upgrade frcnn to read it")
    if not isinstance(version, int) or not content.keys() >= set(Checkpoint._fields):
        return None
    return Checkpoint(*(content[name] for name in Checkpoint._fields))


def read_stopped_run(path: Path) -> Checkpoint:
    checkpoint = own_checkpoint(read_weights_file(path, training=True), path)
    if not checkpoint or not checkpoint.training:
        raise UserError(f"{path}: damaged, or not a run's own last.pt, so it cannot be resumed")
    return checkpoint

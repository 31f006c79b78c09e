"""Quantising a graph's heavy layers to 8 bits, with ranges from the user's own pictures."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node
from tqdm import tqdm

from config import ModelConfig
from model.onnx.pooling import pool_in_8_bits
from model.onnx.runtime import quiet_runtime
from utils.images import ImageFile, read_image
from utils.tiling import tiles_of

PICTURES = 32
OUTPUT_LAYERS = ("score", "loc", "cls_loc")


def _inputs(files: Sequence[ImageFile], side: int) -> Iterator[dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    for place in tqdm(rng.permutation(len(files))[:PICTURES], "calibrating", leave=False):
        image = read_image(files[place])
        tiles = tiles_of(image.shape[:2], side)
        left, top, right, bottom = tiles[rng.integers(len(tiles))].window
        yield {"image": np.ascontiguousarray(image[top:bottom, left:right])}


def _heavy_layers(graph: onnx.GraphProto) -> list[str]:
    """A node's name is its layer's path. Pooling and ReLU between such layers go with them."""
    nodes = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    # Depthwise and attention layers have outliers, for which one range for a tensor is too coarse.
    delicate = any(
        a.name == "group" and a.i > 1 for n in nodes if "extractor" in n.name for a in n.attribute
    )
    delicate |= any(node.op_type == "Softmax" and "extractor" in node.name for node in graph.node)
    chosen, outputs = [], set()
    for node in graph.node:
        layer = (
            node.name.rpartition("/")[0].rpartition("/")[2].partition(".")[0].rstrip("_0123456789")
        )
        heavy = node.op_type in ("Conv", "Gemm") and layer not in OUTPUT_LAYERS
        follows = node.op_type in ("Relu", "MaxPool") and node.input[0] in outputs
        if (heavy or follows) and not (delicate and "extractor" in node.name):
            chosen.append(node.name)
            outputs.update(node.output)
    return chosen


def _normalize_in_planes(graph: onnx.GraphProto) -> None:
    """8-bit layers are channels-last, and the runtime carries that back as far as it can.

    Arithmetic on rows of three values is ten times slower, so a Reshape stands in its way.
    """
    padded = {n.output[0] for n in graph.node if n.op_type == "Pad" and "extractor" not in n.name}
    for place, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "QuantizeLinear" and (pixels := node.input[0]) in padded:
            size, node.input[0] = f"{pixels}/size", f"{pixels}/planes"
            graph.node.insert(place, make_node("Reshape", [pixels, size], node.input[:1]))
            graph.node.insert(place, make_node("Shape", [pixels], [size]))


def quantize(
    model: onnx.ModelProto, files: Sequence[ImageFile], config: ModelConfig
) -> onnx.ModelProto:
    quiet_runtime()
    from onnxruntime.quantization import QuantType, quantize_static

    inputs = _inputs(files, config.tile)
    reader: Any = SimpleNamespace(get_next=lambda: next(inputs, None))
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, "model.onnx"))
        logging.disable(logging.WARNING)  # it gives advice through the root logger
        try:
            quantize_static(
                path,
                path,
                reader,
                op_types_to_quantize=["Conv", "Gemm", "Relu", "MaxPool"],
                nodes_to_quantize=_heavy_layers(model.graph),
                activation_type=QuantType.QUInt8,
                per_channel=True,
                extra_options={"CalibMovingAverage": True},  # one picture's outlier sets no range
                reduce_range=True,  # 7-bit weights, or CPUs without VNNI would saturate
            )
        finally:
            logging.disable(logging.NOTSET)
        model = onnx.load(path)
    pool_in_8_bits(model, max(config.min_size, config.max_size))
    _normalize_in_planes(model.graph)
    return model

"""RoI max pooling on 8-bit maps. onnxruntime's own takes only floats, and runs on one thread.

A table holds the maximum of every window of a few sizes. Two windows cover any span, so a bin is
the maximum of four of the table's rows.
"""

import io
import math
import warnings

import onnx
import torch
from onnx.helper import make_node
from torch import Tensor, nn


class TablePooling(nn.Module):
    """As `roi_pool`, for one picture's map, whose sides are at most `cells` long."""

    def __init__(self, size: int, scale: float, cells: int) -> None:
        super().__init__()
        self.size, self.scale = size, scale
        longest_bin = math.ceil((cells + 1) / size) + 1
        self.windows = [2**level for level in range((longest_bin - 1).bit_length())]

    def forward(self, x: Tensor, rois: Tensor, zero: Tensor) -> Tensor:
        """`rois` are `[R, 5]`, as ONNX has them. An empty bin gets `zero`."""
        height, width = x.shape[2:]
        table = self._windows(self._windows(x[0].permute(1, 2, 0), 0), 1).flatten(0, 1)
        table = torch.cat([table, zero.expand_as(table[:1])])

        *rows, has_rows = self._cover(rois[:, 2, None, None], rois[:, 4, None, None], height, 1)
        *columns, has_columns = self._cover(
            rois[:, 1, None, None], rois[:, 3, None, None], width, 2
        )
        stride, filled = width * len(self.windows), has_rows & has_columns
        a, b, c, d = (table[(y * stride + x).where(filled, -1)] for y in rows for x in columns)
        return a.maximum(b).maximum(c.maximum(d)).permute(0, 3, 1, 2)

    def _windows(self, x: Tensor, axis: int) -> Tensor:
        """The maxima of the windows that start at each cell, one size after another."""
        places, maxima = torch.arange(x.shape[axis]), [x]
        for half in self.windows[:-1]:
            further = maxima[-1].index_select(axis, (places + half).minimum(places[-1]))
            maxima.append(maxima[-1].maximum(further))
        return torch.cat(maxima, axis)

    def _cover(self, low: Tensor, high: Tensor, cells: int, axis: int) -> tuple[Tensor, ...]:
        """Each bin's two windows, and whether it has any cells, as in roi.cu's `bin_span`."""
        first, last = ((edge * self.scale + 0.5).floor() for edge in (low, high))
        step = (last - first + 1).clamp(min=1) / self.size
        bins, limit = torch.arange(self.size)[None, None].movedim(2, axis), torch.as_tensor(cells)
        begin = (first + (bins * step).floor()).long().minimum(limit)
        end = (first + ((bins + 1) * step).ceil()).long().minimum(limit)
        level = sum((end - begin > window).long() for window in [*self.windows[1:], 2**31])
        start = level * cells
        return start + begin, start + end - torch.tensor(self.windows)[level], end > begin


def pool_in_8_bits(model: onnx.ModelProto, longest_side: int) -> None:
    """Rounding keeps the order of values, so it may come before the pooling as well as after."""
    for pool in [node for node in model.graph.node if node.op_type == "MaxRoiPool"]:
        rounding = _reader(model, pool)
        while rounding and rounding.op_type in ("Transpose", "Flatten"):
            rounding = _reader(model, rounding)
        if rounding and rounding.op_type == "QuantizeLinear":
            _round_first(model, pool, rounding, longest_side)


def _round_first(
    model: onnx.ModelProto, pool: onnx.NodeProto, rounding: onnx.NodeProto, longest_side: int
) -> None:
    settings = {a.name: onnx.helper.get_attribute_value(a) for a in pool.attribute}
    size, scale = settings["pooled_shape"][0], settings["spatial_scale"]
    table = _traced(TablePooling(size, scale, math.ceil(longest_side * scale)), model)
    table = onnx.compose.add_prefix_graph(table, f"{pool.name}/")
    x, rois, zero = (value.name for value in table.input)
    new = [
        make_node("QuantizeLinear", [pool.input[0], *rounding.input[1:]], [x]),
        make_node("Identity", [pool.input[1]], [rois]),
        make_node("Identity", [rounding.input[2]], [zero]),
        *table.node,
        make_node("Identity", [table.output[0].name], pool.output),
    ]
    rounding.CopyFrom(make_node("Identity", rounding.input[:1], rounding.output))
    nodes = model.graph.node
    place = list(nodes).index(pool)
    del nodes[place], model.graph.value_info[:]  # which has the old types
    for node in reversed(new):
        nodes.insert(place, node)


def _reader(model: onnx.ModelProto, node: onnx.NodeProto) -> onnx.NodeProto | None:
    readers = [other for other in model.graph.node if node.output[0] in other.input]
    return readers[0] if len(readers) == 1 else None


def _traced(pooling: TablePooling, model: onnx.ModelProto) -> onnx.GraphProto:
    file, zero = io.BytesIO(), torch.tensor(0, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            pooling,
            (zero.repeat(1, 2, 3, 4), torch.zeros(6, 5), zero),
            file,  # type: ignore[arg-type]
            input_names=["x", "rois", "zero"],
            dynamic_axes={"x": {1: "channels", 2: "height", 3: "width"}, "rois": {0: "count"}},
            opset_version=next(each.version for each in model.opset_import if not each.domain),
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue()).graph

"""Writing a detector as one ONNX file, with its resizing and post-processing inside."""

import io
import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
import skimage.data
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from model.detector import Detector
from model.inference import evaluating
from model.onnx.runtime import FORMAT_VERSION, LEAST_SCORE, open_session
from utils.boxes import clip_bbox
from utils.files import atomic_write
from utils.images import ImageFile
from utils.messages import UserError, first_line, log
from utils.preprocess import resize, to_tensor
from utils.sizing import Sizing, sizing_of
from utils.structures import MIN_CANVAS, Batch

OPSET = 18  # the first whose Resize has antialiasing
OUTPUTS = ["boxes", "labels", "scores"]
EXAMPLE_SIZE, OTHER_SIZES = (375, 500), ((640, 427), (200, 520))


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Tensor) -> Tensor:
        return F.interpolate(x, shape[2:].tolist(), mode="bilinear", antialias=True)

    @staticmethod
    def symbolic(graph: Any, x: Any, shape: Any, mode: str = "linear") -> Any:
        absent = graph.op("prim::Constant")
        absent.setType(torch._C.OptionalType.ofTensor())
        as_pillow = {"antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}
        return graph.op("Resize", x, absent, absent, shape, mode_s=mode, **as_pillow)


def _bicubic(graph: Any, x: Any, size: Any, *_: Any) -> Any:
    """With which a transformer fits its position embedding to the picture."""
    first_two = graph.op("Constant", value_t=torch.arange(2))
    kept = graph.op("Gather", graph.op("Shape", x), first_two)
    shape = graph.op("Concat", kept, graph.op("Cast", size, to_i=onnx.TensorProto.INT64), axis_i=0)
    return _Resize.symbolic(graph, x, shape, "cubic")


def _resized_shape(sizing: Sizing, size: Tensor) -> Tensor:
    """`Sizing.shape`, in the graph."""
    if sizing.mode in ("warp", "crop"):
        return torch.full_like(size, sizing.min_size)
    longest = sizing.max_size if sizing.mode == "keep" else sizing.min_size
    limits, size = torch.tensor([sizing.min_size, longest]).double(), size.double()
    scale = (limits / torch.stack([size.min(), size.max()])).min()
    return (size * scale).round().long().clamp(min=1)


class _WholePicture(nn.Module):
    """`run_network`, in the graph."""

    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model, self.sizing = model, sizing_of(model.config)

    def forward(self, image: Tensor, score_thresh: Any) -> tuple[Tensor, Tensor, Tensor]:
        whole = size = torch.stack([torch.as_tensor(n) for n in image.shape[:2]])
        if self.sizing.mode == "crop":
            size = whole.min().expand(2)
        corner = (whole - size) // 2
        image = image[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]
        shape = _resized_shape(self.sizing, size)
        pixels = image.permute(2, 0, 1)[None].float()
        pixels = _Resize.apply(pixels, torch.cat([torch.tensor([1, 3]), shape])).round()
        spare: Any = (MIN_CANVAS - shape).clamp(min=0)
        pixels = F.pad(pixels, (0, spare[1], 0, spare[0]))

        scale, nothing = shape.max().float() / size.max(), torch.zeros(1, 0)
        batch = Batch(pixels, shape[None].float(), scale[None], nothing, nothing)
        boxes, labels, scores = self.model.detect(batch, score_thresh)
        growth, shift = (x.flip(0).repeat(2) for x in (size.float() / shape, corner.float()))
        boxes = clip_bbox(boxes * growth + shift, whole[None].float())
        real = (scores[0] > -torch.inf).nonzero()[:, 0]
        return boxes[0, real], labels[0, real], scores[0, real]


def _photograph(size: Sequence[int]) -> Tensor:
    return resize(to_tensor(skimage.data.astronaut()), size)


def _trace(model: Detector) -> onnx.ModelProto:
    file, example = io.BytesIO(), _photograph(EXAMPLE_SIZE).permute(1, 2, 0)
    axes = {"image": {0: "height", 1: "width"}} | {name: {0: "detections"} for name in OUTPUTS}
    # The tracer warns of every size that it meets. `_check` stands in for those warnings.
    with warnings.catch_warnings(action="ignore"), evaluating(model):
        torch.onnx.register_custom_op_symbolic("aten::_upsample_bicubic2d_aa", _bicubic, OPSET)
        torch.onnx.export(
            _WholePicture(model),
            (example, torch.tensor(0.0)),
            file,  # type: ignore[arg-type]
            input_names=["image", "score_thresh"],
            output_names=OUTPUTS,
            dynamic_axes=axes,
            opset_version=OPSET,
            training=torch.onnx.TrainingMode.PRESERVE,
            dynamo=False,
            autograd_inlining=False,
        )
    return onnx.load_from_string(file.getvalue())


def _check(model: Detector, graph: onnx.ModelProto) -> None:
    """A trace silently keeps any choice that Python made for the example's size."""
    session = open_session(graph.SerializeToString())
    for size in OTHER_SIZES:
        image = _photograph(sizing_of(model.config).shape(size))
        inputs = {
            "image": image.permute(1, 2, 0).contiguous().numpy(),
            "score_thresh": torch.tensor(0.0).numpy(),
        }
        boxes, labels, scores = map(torch.from_numpy, session.run(OUTPUTS, inputs))
        best = [column[:10, None] for column in model.look(image, 0, "fp32").detections]
        twins = (
            ((best[0] - boxes).abs() < 2).all(-1)
            & (best[1] == labels)
            & ((best[2] - scores).abs() < 0.03)
        )
        if twins.any(1).sum() < len(twins) / 2:  # near ties may fall either way
            raise ValueError("the graph finds other boxes than the model does")


def export_onnx(
    model: Detector,
    path: str | Path,
    score_thresh: float | None = None,
    calibration: Sequence[ImageFile] = (),
) -> None:
    """The model is on the CPU. With pictures for `calibration`, its heavy layers become int8."""
    try:
        graph = _trace(model)
        _check(model, graph)
    except Exception as error:  # neither the exporter's errors nor the runtime's have a common base
        cause = first_line(error)[:200]
        raise UserError(f"cannot export this {model.config.backbone} model: {cause}") from error
    least = onnx.helper.make_tensor(
        graph.graph.input.pop().name, onnx.TensorProto.FLOAT, [], [LEAST_SCORE]
    )
    graph.graph.initializer.append(least)
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 4
    if calibration:
        from model.onnx.int8 import quantize

        graph = quantize(graph, calibration, model.config)

    metadata = {
        "format_version": FORMAT_VERSION,
        "label_names": model.label_names,
        "thresholds": model.class_thresholds(score_thresh),
        "config": asdict(model.config),
    }
    onnx.helper.set_model_props(
        graph, {k: json.dumps(v, ensure_ascii=False) for k, v in metadata.items()}
    )
    content = graph.SerializeToString()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(Path(path)) as file:
        file.write(content)
    log.info(f"Wrote {path} ({len(content) / 1e6:.0f} MB)")
    if model.config.tile:
        log.info(
            f"The graph takes one tile. predict and eval cut tiles of {model.config.tile} for it"
        )

"""Running an exported file with onnxruntime, on the CPU."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import ModelConfig, Precision
from model.inference import Predictor, Sighting
from utils.flags import dashed
from utils.messages import FileError, UserError
from utils.structures import Detections
from utils.tiling import check_tile

FORMAT_VERSION = 1
LEAST_SCORE = 0.01


def quiet_runtime() -> Any:
    """onnxruntime, with its telemetry off before it can send any."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(4)  # its errors are raised as well
    return onnxruntime


def open_session(content: bytes) -> Any:
    runtime = quiet_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    return runtime.InferenceSession(content, options, ["CPUExecutionProvider"])


class OnnxDetector(Predictor):
    def __init__(self, session: Any, metadata: dict[str, Any]) -> None:
        self.session, self.label_names = session, tuple(metadata["label_names"])
        self.thresholds = tuple(metadata["thresholds"])
        values = metadata["config"].items()
        self.config = ModelConfig(**{k: tuple(v) if isinstance(v, list) else v for k, v in values})  # type: ignore[arg-type]

    def look(self, image: Tensor, score_thresh: float, precision: Precision) -> Sighting:
        outputs = self.session.run(None, {"image": image.permute(1, 2, 0).contiguous().numpy()})
        found = Detections(*map(torch.from_numpy, outputs))
        return Sighting(found.chosen(found.scores > score_thresh), torch.zeros(0, 4))


def load_onnx(path: str | Path, **changes: Any) -> OnnxDetector:
    """Of its settings, only `tile` lies outside the graph, and can be changed."""
    if fixed := sorted(changes.keys() - {"tile"}):
        raise UserError(f"an ONNX file's {dashed(fixed[0])} is fixed; give that flag to export")
    check_tile(changes.get("tile", 0))
    content = Path(path).read_bytes()
    try:
        session = open_session(content)
        stored = session.get_modelmeta().custom_metadata_map
        newer = int(stored["format_version"]) > FORMAT_VERSION
        keys = ("label_names", "thresholds", "config")
        model = None if newer else OnnxDetector(session, {k: json.loads(stored[k]) for k in keys})
    except Exception:  # the runtime's errors have no common base
        raise FileError(path, "not an ONNX file that frcnn exported, or a damaged one") from None
    if model is None:
        raise FileError(path, "has a newer format; upgrade frcnn to read it")
    model.config = replace(model.config, **changes)
    return model

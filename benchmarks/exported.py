"""A checkpoint beside its ONNX files: their time for a picture, and their mAP."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import compare, describe
from data.sources import Sources
from model import load_model
from model.inference import Predictor
from model.onnx.export import export_onnx
from model.onnx.runtime import load_onnx
from trainer import evaluate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load-path", required=True)
    parser.add_argument("--data", required=True)
    options = parser.parse_args()

    data, model = Sources(options.data).for_training(), load_model(options.load_path)
    models: dict[str, Predictor] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, pictures in (
            ("onnxruntime, int8", data.train.files()),
            ("onnxruntime, fp32", []),
        ):
            export_onnx(model, Path(folder, "model.onnx"), calibration=pictures)
            models[name] = load_onnx(Path(folder, "model.onnx"))
    models["PyTorch, fp32"] = model

    split, cpu = data.test or data.val or data.train, torch.device("cpu")
    print(describe(cpu))
    work = {name: partial(m.predict, split.file(0), 0.05, "fp32") for name, m in models.items()}
    compare("prediction", work, cpu, rounds=5)
    for name, each in models.items():
        print(f"{name}: mAP {evaluate(each, split, precision='fp32').map:.4f}", flush=True)

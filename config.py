"""Every setting, one documented field per command-line flag, and the presets."""

from dataclasses import dataclass, field
from typing import Any, Literal

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Model = Literal["vgg16", "demo"]
Metric = Literal["voc07", "voc12", "coco"]

DATA_HELP = "VOC, COCO, YOLO or TFRecord data, or demo, voc2007 or voc2012; A,B joins data sets"


def flag(default: Any, text: str, **limits: float) -> Any:
    """A field with its line of `--help`, and its limits: `above`, `least` and `most`."""
    return field(default=default, metadata={"help": text, **limits})


@dataclass(frozen=True)
class ModelConfig:
    """The detector, by default the paper's. A checkpoint carries this with it."""

    backbone: Literal["vgg16", "resnet18"] = flag("vgg16", "the feature extractor")
    min_size: int = flag(600, "resize a picture's short side to this", least=16, most=8192)
    max_size: int = flag(1000, "but keep its long side at or under this", least=16, most=8192)
    anchor_sizes: tuple[float, ...] = flag((128, 256, 512), "in resized pixels", above=0)
    anchor_ratios: tuple[float, ...] = flag((0.5, 1, 2), "height over width", above=0)
    min_proposal_size: float = flag(16, "shortest side of a proposal, in original pixels", least=0)
    train_proposals: int = flag(2000, "proposals per picture in training", least=1)
    test_proposals: int = flag(300, "most proposals and detections per picture in testing", least=1)
    rois: int = flag(128, "proposals per picture that the head trains on", least=4)
    nms_thresh: float = flag(0.3, "IoU above which a class's detections merge", least=0, most=1)
    rpn_sigma: float = flag(3.0, "sigma of the RPN's smooth L1 loss", above=0)
    roi_sigma: float = flag(1.0, "sigma of the head's smooth L1 loss", above=0)
    use_drop: bool = flag(False, "dropout after fc6 and fc7")
    caffe_pretrain: bool = flag(False, "Caffe's VGG16 weights and preprocessing")


@dataclass(frozen=True)
class Recipe:
    """How the weights are learnt, by default as in the paper."""

    epoch: int = flag(14, "passes over the training split", least=1)
    batch_size: int = flag(1, "pictures per step", least=1)
    lr: float = flag(1e-3, "learning rate; biases get twice this", above=0)
    lr_decay: float = flag(0.1, "factor on the rate after 10/14 of the run", above=0)
    warmup: float = flag(0.0, "share of the run over which the rate rises", least=0, most=1)
    weight_decay: float = flag(5e-4, "biases get none", least=0)
    use_adam: bool = flag(False, "AdamW in place of SGD with momentum 0.9; --lr becomes 1e-4")
    augment: Literal["none", "flip", "flip-both"] = flag("flip", "flip-both adds vertical flips")
    use_difficult: bool = flag(False, "learn from boxes marked difficult, which are else ignored")
    seed: int = flag(0, "seed of the weights, the order and the sampling", least=0, most=2**32)


@dataclass(frozen=True)
class Hardware:
    """Where the network runs, and in which number format."""

    device: str = flag("auto", "auto, cpu, cuda or cuda:N")
    precision: Precision = flag("auto", "auto is bf16 where the hardware has it, else fp32")


@dataclass(frozen=True)
class Scoring:
    """Which pictures are read, and how detections are scored on them."""

    data: str | None = flag(None, DATA_HELP)
    metric: Metric | None = flag(None, "by default coco for COCO data, and else voc07")
    test_num: int | None = flag(None, "score only this many pictures of a split", least=1)
    test_num_workers: int | None = flag(None, "threads that read pictures for scoring", least=0)


@dataclass(frozen=True)
class TrainOptions:
    """Where a training run starts from, and where it reports to."""

    model: Model = flag("vgg16", "the preset; demo if there is no --data")
    env: str = flag("faster-rcnn", "the run's name, in visdom and on disk")
    out: str | None = flag(None, "the run folder, if not checkpoints/ENV")
    load_path: str | None = flag(None, "start from this checkpoint's weights and model settings")
    pretrained: bool = flag(True, "start the backbone from ImageNet weights")
    pretrained_path: str | None = flag(None, "a local file of them, in place of the download")
    caffe_pretrain_path: str | None = flag(None, "a file of Caffe's; implies --caffe-pretrain")
    num_workers: int | None = flag(None, "loader processes; None suits the device", least=0)
    visdom: bool = flag(True, "show the run live in a browser")
    port: int = flag(8097, "visdom's port", least=1, most=65535)
    plot_every: int = flag(40, "steps between updates of the dashboard and the log", least=1)


@dataclass(frozen=True)
class Inference:
    """A trained model, and the picture size to run it at."""

    load_path: str | None = flag(None, "the checkpoint")
    min_size: int | None = flag(None, "short side, if not the checkpoint's", least=16, most=8192)
    max_size: int | None = flag(None, "long side, if not the checkpoint's", least=16, most=8192)


@dataclass(frozen=True)
class EvalOptions:
    """What `eval` scores and how it answers."""

    detections: str | None = flag(None, "score this JSON file or folder of devkit result files")
    split: str = flag("test", "the split to score on")
    out: str | None = flag(None, "also write the detections here: ours, COCO's and the devkit's")
    json: bool = flag(False, "print JSON in place of the table")


@dataclass(frozen=True)
class PredictOptions:
    """What `predict` keeps and where it writes."""

    out: str = flag("predictions", "the folder for detections.json and the drawn pictures")
    score_thresh: float = flag(0.5, "keep detections that score above this", least=0, most=1)


@dataclass(frozen=True)
class CheckOptions:
    """What `check` reads and how it answers."""

    data: str | None = flag(None, DATA_HELP)
    model: Model | None = flag(None, "also say how many boxes this preset's anchors cannot match")
    out: str = flag("checks", "the folder for contact-sheet.jpg")
    json: bool = flag(False, "print JSON in place of the text")


@dataclass(frozen=True)
class ConvertOptions:
    """What `convert` reads and writes."""

    data: str | None = flag(None, DATA_HELP)
    to: Literal["voc", "coco", "yolo", "tfrecord"] | None = flag(None, "the format to write")
    out: str | None = flag(None, "a new or empty folder")


# What each preset changes from the defaults above.
PRESETS: dict[str, dict[str, Any]] = {
    "vgg16": {},
    "demo": {
        "backbone": "resnet18",
        "min_size": 240,
        "anchor_sizes": (40, 72, 128),
        "min_proposal_size": 4,
        "train_proposals": 300,
        "test_proposals": 100,
        "rois": 64,
        "epoch": 3,
        "batch_size": 2,
        "use_adam": True,
        "lr": 3e-4,
        "warmup": 0.1,
        "plot_every": 10,
    },
}

# SGD's rate would wreck ImageNet weights under Adam.
ADAM_LR = 1e-4
CAFFE_WEIGHTS = "checkpoints/vgg16_caffe.pth"

# A shell leaves the ~ in --out=~/runs as it is.
PATH_FLAGS = ("out", "load_path", "pretrained_path", "caffe_pretrain_path", "detections")

# simple-faster-rcnn's names for some of the flags.
ALIASES = {
    "voc_data_dir": "data",
    "pretrained_model": "model",
}

"""Every setting, one documented field per command-line flag, and the presets."""

from dataclasses import dataclass, field
from typing import Any, Literal

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Model = Literal["vgg16", "resnet101", "resnet50_fpn", "fast", "dino", "ssd300", "ssd512", "demo"]
Resize = Literal["keep", "warp", "pad", "crop"]
Pooling = Literal["max", "align", "align-shifted"]
Metric = Literal["voc07", "voc12", "coco"]

DEFAULT_THRESHOLD = 0.5  # on a detection's score, where validation has chosen none

DATA_HELP = "VOC, COCO, YOLO or TFRecord data, or demo, voc2007 or voc2012; A,B joins data sets"
THRESHOLD_HELP = "one threshold on the scores, in place of the checkpoint's for each class"


def flag(default: Any, text: str, **limits: float) -> Any:
    """A field with its line of `--help`, and its limits: `above`, `least` and `most`."""
    return field(default=default, metadata={"help": text, **limits})


@dataclass(frozen=True)
class ModelConfig:
    """The detector, by default the paper's. A checkpoint carries this with it."""

    detector: Literal["faster_rcnn", "ssd"] = flag("faster_rcnn", "two stages or one")
    backbone: str = flag("vgg16", "the feature extractor: vgg16, or any timm model's name")
    deepest_stride: int = flag(16, "run the backbone down to its map of this stride", least=4)
    frozen_stride: int = flag(2, "do not train it down to its map of this stride", least=0)
    strides: tuple[int, ...] = flag((16,), "of the maps that the detector reads", least=4)
    pyramid_width: int = flag(0, "channels of the FPN; 0 reads the backbone's last map", least=0)
    pyramid_blocks: int = flag(0, "ConvNeXt blocks, in place of the FPN's 3x3 layers", least=0)
    caffe_pretrain: bool = flag(False, "Caffe's VGG16 weights and preprocessing")

    min_size: int = flag(600, "resize a picture's short side to this", least=16, most=8192)
    max_size: int = flag(1000, "but keep its long side at or under this", least=16, most=8192)
    resize: Resize = flag(
        "keep", "keep the shape, or make a square of --min-size; these train warped"
    )
    tile: int = flag(0, "work on overlapping squares of this many original pixels", least=0)

    anchor_sizes: tuple[float, ...] = flag(
        (128, 256, 512), "in resized pixels, shared out among the maps", above=0
    )
    anchor_ratios: tuple[float, ...] = flag((0.5, 1, 2), "height over width", above=0)
    corner_anchors: bool = flag(False, "round anchors and put them on cells' corners (torchvision)")
    border_anchors: bool = flag(False, "also train the anchors that cross the picture's edge")
    box_scales: tuple[float, ...] = flag(
        (0.1, 0.2, 0.37, 0.54, 0.71, 0.88, 1.05), "SSD's s_k: one a map, and one more", above=0
    )

    min_proposal_size: float = flag(16, "shortest side of a proposal, in original pixels", least=0)
    train_candidates: int = flag(12000, "a map's best boxes that enter NMS in training", least=1)
    test_candidates: int = flag(6000, "and in testing; for SSD, a class's best", least=1)
    train_proposals: int = flag(2000, "proposals per picture in training", least=1)
    test_proposals: int = flag(300, "and in testing", least=1)

    rois: int = flag(128, "proposals per picture that the head trains on", least=4)
    positive_rois: float = flag(0.25, "the most of them that are objects", above=0, most=1)
    roi_pooling: Pooling = flag("max", "RoI pooling, RoIAlign, or RoIAlign as torchvision has it")
    roi_size: int = flag(7, "bins along a RoI's side", least=1, most=28)
    head_width: int = flag(0, "of fc6 and fc7; 0 takes VGG's or ResNet's own last layers", least=0)
    use_drop: bool = flag(False, "dropout after fc6 and fc7")
    class_agnostic: bool = flag(False, "one box for each proposal, not one for each class")

    box_loss: str = flag("smooth_l1", "on the final boxes: smooth_l1 or giou")
    alpha: float = flag(1.0, "weight of that loss", least=0)
    rpn_sigma: float = flag(3.0, "sigma of the RPN's smooth L1 loss", above=0)
    roi_sigma: float = flag(1.0, "sigma of the final boxes' smooth L1 loss", above=0)
    label_smoothing: float = flag(0.0, "of the final classes' loss", least=0, most=1)

    min_score: float = flag(0.05, "evaluation counts detections down to this", least=0, most=1)
    detections: int = flag(300, "most detections per picture", least=1)
    nms_thresh: float = flag(0.3, "IoU above which a class's detections merge", least=0, most=1)
    soft_nms: bool = flag(False, "lower the scores of overlapping detections, and keep them")
    box_voting: float = flag(
        0.0, "average each box with those that overlap it so much", least=0, most=1
    )
    flip_test: bool = flag(False, "also detect in the mirrored picture")


@dataclass(frozen=True)
class Recipe:
    """How the weights are learnt, by default as in the paper."""

    epoch: int = flag(14, "passes over the training split", least=1)
    batch_size: int = flag(1, "pictures at once, in each process", least=1)
    accumulate: int = flag(1, "batches whose gradients make one step", least=1)
    lr: float = flag(1e-3, "learning rate; biases get twice this", above=0)
    backbone_lr: float = flag(1.0, "the backbone's rate, as a share of --lr", least=0)
    schedule: Literal["step", "cosine"] = flag("step", "how the rate falls")
    lr_steps: tuple[float, ...] = flag((10 / 14,), "shares of the run at which it steps", above=0)
    lr_decay: float = flag(0.1, "factor on the rate at each such step", above=0)
    warmup: float = flag(0.0, "share of the run over which the rate rises", least=0, most=1)
    weight_decay: float = flag(5e-4, "biases get none", least=0)
    use_adam: bool = flag(False, "AdamW in place of SGD with momentum 0.9; --lr becomes 1e-4")
    average: float = flag(0.0, "keep the weights' mean over about this share of the run", least=0)
    augment: tuple[str, ...] = flag(
        ("flip",), "none, or some of flip, flip-both, multi-scale, colour, crop, jitter, mosaic"
    )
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
    pretrained: bool | Literal["coco"] = flag(
        True, "start the backbone from ImageNet weights; coco starts from torchvision's detector"
    )
    pretrained_path: str | None = flag(None, "a local file of them, in place of the download")
    caffe_pretrain_path: str | None = flag(None, "a file of Caffe's; implies --caffe-pretrain")
    fit: bool = flag(False, "suit the picture size, anchors and epochs to the data")
    eval_every: int = flag(1, "epochs between evaluations", least=1)
    patience: int | None = flag(None, "stop after this many validations with no gain", least=1)
    resume: bool = flag(False, "go on from the run's last.pt, with the run's own settings")
    save_every: float = flag(3, "minutes between saves of last.pt within an epoch", least=0)
    deterministic: bool = flag(False, "make a GPU's run repeat exactly, as a CPU's does; slower")
    num_workers: int | None = flag(None, "loader processes; None suits the device", least=0)
    visdom: bool = flag(True, "show the run live in a browser")
    port: int = flag(8097, "visdom's port", least=1, most=65535)
    plot_every: int = flag(40, "steps between updates of the dashboard and the log", least=1)


@dataclass(frozen=True)
class Inference:
    """A trained model, and what to change from its own settings."""

    load_path: str | None = flag(None, "a checkpoint, ours or another program's, or an ONNX file")
    pretrained: Literal["coco"] | None = flag(None, "in place of one, torchvision's COCO weights")
    model: Model | None = flag(None, "for those: resnet50_fpn, or ssd300")
    caffe_pretrain: bool | None = flag(None, "the preprocessing of a file that does not record it")
    min_size: int | None = flag(None, "short side, if not the checkpoint's", least=16, most=8192)
    max_size: int | None = flag(None, "long side, if not the checkpoint's", least=16, most=8192)
    resize: Resize | None = flag(None, "keep the shape, or make a square of --min-size")
    tile: int | None = flag(None, "side of the tiles, if not the checkpoint's; 0 for none", least=0)
    nms_thresh: float | None = flag(None, "IoU above which detections merge", least=0, most=1)
    soft_nms: bool | None = flag(None, "lower the scores of overlapping detections, and keep them")
    box_voting: float | None = flag(None, "IoU from which boxes vote; 0 for none", least=0, most=1)
    flip_test: bool | None = flag(None, "also detect in the mirrored picture")


@dataclass(frozen=True)
class EvalOptions:
    """What `eval` scores and how it answers."""

    detections: str | None = flag(None, "score this JSON file or folder of devkit result files")
    split: str = flag("test", "the split to score on")
    out: str | None = flag(None, "write report.html and the detections here")
    json: bool = flag(False, "print JSON in place of the table")


@dataclass(frozen=True)
class PredictOptions:
    """What `predict` keeps and where it writes."""

    out: str = flag("predictions", "the folder for detections.json and the drawings")
    score_thresh: float | None = flag(None, THRESHOLD_HELP, least=0, most=1)


@dataclass(frozen=True)
class ExportOptions:
    """What `export` writes."""

    out: str = flag("model.onnx", "the file to write")
    score_thresh: float | None = flag(None, THRESHOLD_HELP, least=0, most=1)
    int8: bool = flag(False, "quantise the heavy layers to 8 bits; needs --data")
    data: str | None = flag(None, "the data set to calibrate --int8 on")


@dataclass(frozen=True)
class CompareOptions:
    """How `compare` answers."""

    out: str = flag("comparison.html", "the page with both runs' curves")
    json: bool = flag(False, "print JSON in place of the text")


@dataclass(frozen=True)
class DashboardOptions:
    """Where `dashboard` shows the runs."""

    port: int = flag(8097, "visdom's port", least=1, most=65535)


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
_MODERN: dict[str, Any] = {"roi_pooling": "align", "border_anchors": True, "min_proposal_size": 0}
_SHORT_RUN: dict[str, Any] = {
    "use_adam": True,
    "schedule": "cosine",
    "warmup": 0.05,
    "weight_decay": 0.05,
}
_LIGHT: dict[str, Any] = {
    **_MODERN,
    **_SHORT_RUN,
    "train_candidates": 1500,
    "test_candidates": 1500,
    "train_proposals": 200,
    "test_proposals": 150,
    "roi_size": 5,
    "class_agnostic": True,
    "roi_sigma": 3.0,
    "min_score": 0.01,
    "detections": 100,
    "nms_thresh": 0.45,
}
_SSD: dict[str, Any] = {
    **_SHORT_RUN,
    "detector": "ssd",
    "resize": "warp",
    "test_candidates": 400,
    "min_score": 0.01,
    "detections": 200,
    "nms_thresh": 0.45,
    "fit": True,
    "batch_size": 4,
    "lr": 3e-4,
    "backbone_lr": 0.3,
    "average": 0.1,
    "augment": ("crop", "colour", "flip"),
}
PRESETS: dict[str, dict[str, Any]] = {
    "vgg16": {},
    "resnet101": {**_MODERN, "backbone": "resnet101.tv_in1k", "frozen_stride": 4, "roi_size": 14},
    "resnet50_fpn": {
        **_MODERN,
        "backbone": "resnet50.tv_in1k",
        "deepest_stride": 32,
        "frozen_stride": 4,
        "strides": (4, 8, 16, 32, 64),
        "pyramid_width": 256,
        "anchor_sizes": (32, 64, 128, 256, 512),
        "train_candidates": 2000,
        "test_candidates": 1000,
        "test_proposals": 1000,
        "rois": 512,
        "head_width": 1024,
        "roi_sigma": 3.0,
        "detections": 100,
        "nms_thresh": 0.5,
        "epoch": 12,
        "batch_size": 2,
        "lr": 2.5e-3,
        "lr_steps": (0.75,),
        "warmup": 0.02,
        "weight_decay": 1e-4,
    },
    "fast": {
        **_LIGHT,
        "fit": True,
        "backbone": "mobilenetv3_large_100.ra_in1k",
        "deepest_stride": 32,
        "frozen_stride": 4,
        "strides": (8,),
        "pyramid_width": 96,
        "anchor_sizes": (24, 48, 96, 192),
        "nms_thresh": 0.55,
        "rois": 96,
        "head_width": 256,
        "batch_size": 2,
        "lr": 1e-3,
        "backbone_lr": 0.3,
        "average": 0.1,
    },
    "dino": {
        **_LIGHT,
        "backbone": "vit_small_patch14_dinov2.lvd142m",
        "frozen_stride": 16,
        "pyramid_width": 192,
        "pyramid_blocks": 3,
        "strides": (8, 16),
        "min_size": 448,
        "max_size": 448,
        "anchor_sizes": (24, 48, 80, 128, 208, 336),
        "train_candidates": 800,
        "test_proposals": 300,
        "rois": 80,
        "positive_rois": 0.33,
        "roi_size": 6,
        "nms_thresh": 0.4,
        "box_voting": 0.6,
        "flip_test": True,
        "head_width": 512,
        "epoch": 8,
        "eval_every": 8,
        "batch_size": 4,
        "lr": 6e-4,
        "average": 0.1,
    },
    "ssd300": {**_SSD, "min_size": 300},
    "ssd512": {
        **_SSD,
        "min_size": 512,
        "box_scales": (0.07, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.05),
    },
    "demo": {
        "backbone": "resnet18.tv_in1k",
        "frozen_stride": 4,
        "min_size": 240,
        "anchor_sizes": (40, 72, 128),
        "min_proposal_size": 4,
        "train_proposals": 300,
        "test_proposals": 100,
        "rois": 64,
        "head_width": 256,
        "detections": 100,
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

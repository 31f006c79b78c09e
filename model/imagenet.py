"""Classification networks and their ImageNet weights, through timm."""

import os
from pathlib import Path
from typing import Any

import timm

from utils.messages import UserError, first_line

# True downloads the weights, False leaves them random, and a path reads them from that file.
Pretrained = bool | str | os.PathLike[str]


def imagenet_network(name: str, pretrained: Pretrained, **options: Any) -> Any:
    if pretrained is False:
        return timm.create_model(name, **options)

    if pretrained is True:
        try:
            return timm.create_model(name, pretrained=True, **options)
        except Exception as error:  # the hub's client has no common base for its errors
            raise UserError(
                f"cannot fetch the ImageNet weights timm/{name} from huggingface.co "
                f"({first_line(error)[:120]}). Connect and try again, set HF_ENDPOINT to a mirror, "
                "pass a copy as --pretrained-path=FILE, or do without: --pretrained=False"
            ) from None

    if not Path(pretrained).is_file():
        raise UserError(f"{pretrained}: no such file of ImageNet weights")
    try:
        source = {"file": os.fspath(pretrained)}
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source, **options)
    except Exception:  # unpickling arbitrary bytes can raise anything
        raise UserError(
            f"{pretrained}: not the ImageNet weights of {name.partition('.')[0]}, "
            "as a state dict in torchvision's or timm's naming"
        ) from None

"""Layers that compute what PyTorch's do, sooner, on a CPU. Elsewhere they are PyTorch's."""

from itertools import pairwise

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from model.ops.convolution import Convolution3x3
from model.ops.winograd import suits_nnpack, suits_winograd

WIDE = 4096  # inputs of a linear layer
# In these, a batch norm that is listed after a convolution is that convolution's only reader.
PLAIN_BLOCKS = ("timm.models.resnet", "timm.models._efficientnet_blocks")


def _is_cpu_fp32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class FastConv2d(nn.Conv2d):
    """Folds the frozen batch norm after it into its weights, and has its own 3x3 algorithms."""

    _next: tuple[nn.Module, str] | None = None  # that norm's parent, and its name there

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x)
        weight, bias = self.weight, self.bias
        norm = getattr(*self._next, None) if self._next else None
        if not isinstance(norm, _Foldable) or norm.training:
            return self._convolve(x, weight, bias)

        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - scale * (norm.running_mean - (0 if bias is None else bias))
        y = self._convolve(x, weight * scale[:, None, None, None], shift)
        y.normalised_by = norm  # type: ignore[attr-defined]
        return y

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        shape = (self.kernel_size, self.stride, self.padding, self.dilation, self.groups)
        if shape != ((3, 3), (1, 1), (1, 1), (1, 1), 1) or self.padding_mode != "zeros":
            return self._conv_forward(x, weight, bias)
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            x, weight = x.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        elif self.in_channels == 3 and suits_nnpack(x) and suits_winograd(x, self.out_channels):
            # The next layer is NNPACK's. Changing layout is cheapest on this narrow side.
            return self._conv_forward(x.contiguous(), weight.contiguous(), bias)
        return Convolution3x3.apply(x, weight, bias)


class _Foldable(nn.BatchNorm2d):
    running_mean: Tensor
    running_var: Tensor


class FoldableBatchNorm2d(_Foldable):
    def forward(self, x: Tensor) -> Tensor:
        return x if getattr(x, "normalised_by", None) is self else super().forward(x)


class FoldableBatchNormAct2d(BatchNormAct2d, _Foldable):
    def forward(self, x: Tensor) -> Tensor:
        folded = getattr(x, "normalised_by", None) is self
        return self.act(self.drop(x)) if folded else super().forward(x)


class IndexFreeMaxPool2d(nn.MaxPool2d):
    """PyTorch's pooling is slow in NNPACK's layout, and finds indices even when none are needed."""

    def forward(self, x: Tensor) -> Tensor:
        odd = self.ceil_mode and (x.shape[2] % 2 or x.shape[3] % 2)
        channels_last = x.is_contiguous(memory_format=torch.channels_last)
        if not x.is_cpu or x.requires_grad or odd or channels_last:
            return super().forward(x)
        rows = torch.maximum(x[..., :-1:2, :], x[..., 1::2, :])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class TransposedLinear(nn.Linear):
    """With few rows and a huge weight, BLAS is up to a third faster with the weight on the left."""

    def forward(self, x: Tensor) -> Tensor:
        if _is_cpu_fp32(x) and x.ndim == 2:
            return torch.addmm(self.bias[:, None], self.weight, x.T).T
        return super().forward(x)


FOLDABLE = {nn.BatchNorm2d: FoldableBatchNorm2d, BatchNormAct2d: FoldableBatchNormAct2d}


def use_fast_layers(network: nn.Module) -> None:
    """Switch the layers that qualify, in place. Parameters and their names stay as they are."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d:
            layer.__class__ = FastConv2d
        elif type(layer) is nn.MaxPool2d:
            window = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
            if window == (2, 2, 0, 1) and not layer.return_indices:
                layer.__class__ = IndexFreeMaxPool2d
        elif type(layer) is nn.Linear and layer.in_features >= WIDE and layer.bias is not None:
            layer.__class__ = TransposedLinear

    for block in network.modules():
        if type(block).__module__ in PLAIN_BLOCKS:
            _pair_with_norms(block)
            if isinstance(getattr(block, "downsample", None), nn.Sequential):
                _pair_with_norms(block.get_submodule("downsample"))
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _pair_with_norms(block: nn.Module) -> None:
    for (_, conv), (name, norm) in pairwise(block.named_children()):
        if isinstance(conv, FastConv2d) and type(norm) in FOLDABLE and norm.affine:
            conv._next, norm.__class__ = (block, name), FOLDABLE[type(norm)]

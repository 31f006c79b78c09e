"""Layers that compute what PyTorch's do, sooner, on a CPU. Elsewhere they are PyTorch's."""

import math
from itertools import pairwise

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from model.ops import cpu
from model.ops.convolution import Convolution3x3, dilated, quickest_dtype, suits_winograd
from model.ops.linear import linear

WIDE = 4096  # inputs of a linear layer
# In these, a batch norm that is listed after a convolution is that convolution's only reader.
PLAIN_BLOCKS = ("timm.models.resnet", "timm.models._efficientnet_blocks")


def _is_cpu_fp32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class FastConv2d(nn.Conv2d):
    """Does the work of a frozen batch norm or ReLU after it, and has its own 3x3 algorithms."""

    _next: tuple[nn.Module, str] | None = None  # that layer's parent, and its name there

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x)
        after = getattr(*self._next, None) if self._next else None
        if isinstance(after, _Foldable) and not after.training:
            y = self._convolve_and_normalize(x, after)
        else:
            after = after if isinstance(after, FoldableReLU) else None
            y = self._convolve(x, self.weight, self.bias, relu=after is not None)
        y.has_been_through = after  # type: ignore[attr-defined]
        return y

    def _convolve_and_normalize(self, x: Tensor, norm: "_Foldable") -> Tensor:
        """The norm's scale goes into the weight or onto the output, whichever is smaller."""
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        bias = norm.bias - scale * (norm.running_mean - (0 if self.bias is None else self.bias))
        scale = scale[:, None, None]
        cells = x.shape[0] * x.shape[2] * x.shape[3] // math.prod(self.stride)
        if torch.jit.is_tracing() or not _is_cpu_fp32(x) or self.weight[0].numel() < cells:
            return self._convolve(x, self.weight * scale[..., None], bias, relu=False)
        return (
            self._convolve(x, self.weight, None, relu=False).mul_(scale).add_(bias[:, None, None])
        )

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        if torch.is_autocast_enabled("cpu") and x.shape[3] < self.stride[1]:
            # On so thin a map, oneDNN leaves part of a 16-bit weight's gradient uninitialised.
            with torch.autocast("cpu", enabled=False):
                return self._convolve(x.float(), weight, bias, relu)
        step = self.dilation[0]
        shape = (self.kernel_size, self.stride, self.padding, self.dilation, self.groups)
        own = shape == ((3, 3), (1, 1), (step, step), (step, step), 1)
        own &= self.padding_mode == "zeros" and not torch.jit.is_tracing()
        if own and torch.is_autocast_enabled("cpu"):
            dtype = quickest_dtype(x, weight)
            x, weight = x.to(dtype), weight.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        if own and step == 1:
            return Convolution3x3.apply(x, weight, bias, relu)
        if own and suits_winograd(x) and min(x.shape[2:]) > 3 * step:
            return dilated(x, weight, bias, relu, step)
        if self._trains_depthwise(x, weight):
            from model.ops.depthwise import Depthwise

            y = Depthwise.apply(x, weight, bias, self.stride[0], self.padding[0])
        else:
            y = self._conv_forward(x, weight, bias)
        return y.relu_() if relu else y

    def _trains_depthwise(self, x: Tensor, weight: Tensor) -> bool:
        if not (torch.is_grad_enabled() and 1 < self.groups == self.in_channels == len(weight)):
            return False
        even = len(set(self.stride)) == len(set(self.padding)) == 1 and self.dilation == (1, 1)
        usual = self.padding_mode == "zeros" and x.ndim == 4 and x.dtype != torch.float64
        return even and usual and not torch.jit.is_tracing() and cpu.available()


class FoldableReLU(nn.ReLU):
    def forward(self, x: Tensor) -> Tensor:
        return x if _done(self, x) else super().forward(x)


def _done(layer: nn.Module, x: Tensor) -> bool:
    return getattr(x, "has_been_through", None) is layer


class _Foldable(nn.BatchNorm2d):
    running_mean: Tensor
    running_var: Tensor


class FoldableBatchNorm2d(_Foldable):
    def forward(self, x: Tensor) -> Tensor:
        return x if _done(self, x) else super().forward(x)


class FoldableBatchNormAct2d(BatchNormAct2d, _Foldable):
    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.drop(x)) if _done(self, x) else super().forward(x)


class IndexFreeMaxPool2d(nn.MaxPool2d):
    """PyTorch's pooling finds the maxima's places even when no gradient will need them."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or not cpu.has_kernels(x):
            return super().forward(x)
        from model.ops.pooling import halve

        height, width = ((side + self.ceil_mode) // 2 for side in x.shape[2:])
        y = x.new_empty(len(x), height, width, x.shape[1])
        halve(cpu.channels_last(x), y)
        return y.permute(0, 3, 1, 2)


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.ndim == 2 and self.weight.dtype == torch.float32:
            if torch.is_autocast_enabled("cpu"):
                return linear(x.to(torch.get_autocast_dtype("cpu")), self.weight, self.bias)
            if x.dtype == torch.float32 and not torch.jit.is_tracing():
                return linear(x, self.weight, self.bias)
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
            layer.__class__ = FastLinear

    for block in network.modules():
        if isinstance(block, nn.Sequential):
            for (_, conv), (name, relu) in pairwise(block._modules.items()):
                if isinstance(conv, FastConv2d) and type(relu) is nn.ReLU and relu.inplace:
                    conv._next, relu.__class__ = (block, name), FoldableReLU
        if type(block).__module__ in PLAIN_BLOCKS:
            _pair_with_norms(block)
            if isinstance(getattr(block, "downsample", None), nn.Sequential):
                _pair_with_norms(block.get_submodule("downsample"))
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _pair_with_norms(block: nn.Module) -> None:
    for (_, conv), (name, norm) in pairwise(block.named_children()):
        if isinstance(conv, FastConv2d) and type(norm) in FOLDABLE and norm.affine:
            conv._next, norm.__class__ = (block, name), FOLDABLE[type(norm)]

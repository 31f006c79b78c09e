"""Layers that compute what PyTorch's do, sooner, in fp32 on a CPU. Elsewhere they are PyTorch's."""

import torch
from torch import Tensor, nn

from model.ops.winograd import MIN_CELLS, WinogradConvolution, min_channels

WIDE = 4096  # inputs of a linear layer


def _is_cpu_fp32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class WinogradConv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if _is_cpu_fp32(x) and x.shape[2:].numel() >= MIN_CELLS:
            if self.in_channels >= min_channels():
                return WinogradConvolution.apply(x, self.weight, self.bias)
            if self.out_channels >= min_channels():
                # The next layer is NNPACK's. Changing layout is cheapest on this narrow side.
                return self._conv_forward(x.contiguous(), self.weight.contiguous(), self.bias)
        return super().forward(x)


class IndexFreeMaxPool2d(nn.MaxPool2d):
    """PyTorch's pooling is slow in NNPACK's layout, and finds indices even when none are needed."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or x.is_contiguous(memory_format=torch.channels_last):
            return super().forward(x)
        rows = torch.maximum(x[..., :-1:2, :], x[..., 1::2, :])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class TransposedLinear(nn.Linear):
    """With few rows and a huge weight, BLAS is up to a third faster with the weight on the left."""

    def forward(self, x: Tensor) -> Tensor:
        if _is_cpu_fp32(x) and x.ndim == 2:
            return torch.addmm(self.bias[:, None], self.weight, x.T).T
        return super().forward(x)


def use_fast_layers(network: nn.Module) -> None:
    """Switch the layers that qualify, in place. Parameters and their names stay as they are."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d:
            shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros":
                layer.__class__ = WinogradConv2d
        elif type(layer) is nn.MaxPool2d:
            window = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
            if window == (2, 2, 0, 1) and not (layer.ceil_mode or layer.return_indices):
                layer.__class__ = IndexFreeMaxPool2d
        elif type(layer) is nn.Linear and layer.in_features >= WIDE and layer.bias is not None:
            layer.__class__ = TransposedLinear
    network.to(memory_format=torch.channels_last)

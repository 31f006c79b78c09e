"""The feature pyramid (Lin et al. 2017): deep maps' meaning, carried up to the finer maps."""

from collections.abc import Sequence
from functools import reduce

from timm.models.convnext import ConvNeXtBlock
from torch import Tensor, nn
from torch.nn import functional as F

from config import ModelConfig
from model.backbones import Backbone, nominal_stride


class FeaturePyramid(nn.Module):
    """Maps of one width at the configured strides, from whichever maps the backbone has."""

    def __init__(self, backbone: Backbone, config: ModelConfig) -> None:
        super().__init__()
        wanted, width = config.strides, config.pyramid_width
        self.given, self.wanted = tuple(map(nominal_stride, backbone.strides)), tuple(wanted)
        deepest = self.given[-1]
        self.strides = tuple(stride * backbone.strides[-1] / deepest for stride in wanted)
        # From the deepest map up to the finest one that is wanted.
        self.path = tuple(deepest >> i for i in range(max(deepest // wanted[0], 1).bit_length()))

        self.lateral = nn.ModuleList(nn.Conv2d(count, width, 1) for count in backbone.channels)
        # A frozen backbone cannot learn where objects end, so these layers do it for all the maps.
        blocks = range(config.pyramid_blocks)
        self.blocks = nn.Sequential(
            *(ConvNeXtBlock(width, mlp_ratio=2, ls_init_value=0.5) for _ in blocks)
        )
        # A plain transformer has no finer map to add, so the upsampling itself has to be learnt.
        self.upsample = nn.ModuleDict(
            {
                str(s): nn.ConvTranspose2d(width, width, 2, 2)
                for s in self.path
                if s not in self.given
            }
        )
        outputs = [s for s in self.path if s in wanted] or [deepest]
        self.output = nn.ModuleDict({str(s): _output_layer(config) for s in outputs})
        for layer in (*self.lateral, *self.output.values()):
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_uniform_(layer.weight, a=1)
                nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        levels: dict[int, Tensor] = {}
        merged = None
        for stride in self.path:
            own = zip(self.lateral, maps, self.given, strict=True)
            parts = [lateral(x) for lateral, x, given in own if given == stride]
            if merged is not None and parts:
                parts.append(F.interpolate(merged, parts[0].shape[2:], mode="nearest"))
            elif merged is not None:
                parts.append(self.upsample[str(stride)](merged))
            merged = reduce(Tensor.add_, parts)
            if stride == self.path[0]:
                merged = self.blocks(merged)
            if str(stride) in self.output:
                levels[stride] = self.output[str(stride)](merged)

        while (coarsest := max(levels)) < self.wanted[-1]:
            levels[2 * coarsest] = levels[coarsest][:, :, ::2, ::2]
        return [levels[stride] for stride in self.wanted]


def _output_layer(config: ModelConfig) -> nn.Module:
    width = config.pyramid_width
    return nn.Identity() if config.pyramid_blocks else nn.Conv2d(width, width, 3, padding=1)

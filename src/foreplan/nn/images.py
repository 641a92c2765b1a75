"""Image encoders with their decoders. Images are [batch, side, side, channels]."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foreplan.nn.layers import Activation, activate, mlp

_FRAMES_PER_BLOCK = 64  # a block's activations stay in the cache from one layer to the next


class ImageCoder(nn.Module, ABC):
    """`encode` reads, and `decode` writes, the flat order of pixels that `arrange` makes."""

    embedding_size: int

    def __init__(self, side: int, channels: int) -> None:
        super().__init__()
        self.shape = (side, side, channels)

    def arrange(self, images: Tensor) -> Tensor:
        return images.flatten(1)

    def restore(self, pixels: Tensor) -> Tensor:
        return pixels.unflatten(1, self.shape)

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, features: Tensor) -> Tensor: ...


class PatchCoder(ImageCoder):
    """One dense layer shared by all patches, then a dense layer over the whole image.

    This is a convolution whose stride equals its kernel, written as plain matrix products, which
    a CPU runs at full speed where narrow convolutions do not.
    """

    def __init__(
        self,
        side: int,
        channels: int,
        features: int,
        *,
        patch: int,
        patch_features: int,
        width: int,
        activation: Activation,
        layer_norm: bool,
    ) -> None:
        super().__init__(side, channels)
        self._grid, self._patch = side // patch, patch
        self._patch_pixels, self._patch_features = patch * patch * channels, patch_features
        all_features = self._grid**2 * patch_features
        self.embedding_size = width
        self.read_patch = mlp(self._patch_pixels, [patch_features], None, activation)
        self.read_image = mlp(all_features, [width], None, activation, layer_norm)
        self.write_image = mlp(features, [width, all_features], None, activation)
        self.write_patch = nn.Linear(patch_features, self._patch_pixels)

    def arrange(self, images: Tensor) -> Tensor:
        rows = images.reshape(len(images), self._grid, self._patch, self._grid, -1)
        return rows.transpose(2, 3).flatten(1)

    def restore(self, pixels: Tensor) -> Tensor:
        patches = pixels.view(len(pixels), self._grid, self._grid, self._patch, -1)
        return patches.transpose(2, 3).reshape(-1, *self.shape)

    def encode(self, pixels: Tensor) -> Tensor:
        patches = self.read_patch(pixels.view(-1, self._patch_pixels))
        embedding: Tensor = self.read_image(patches.view(len(pixels), -1))
        return embedding

    def decode(self, features: Tensor) -> Tensor:
        patches: Tensor = self.write_patch(self.write_image(features).view(-1, self._patch_features))
        return patches.view(len(features), -1)


class ConvCoder(ImageCoder):
    """The four unpadded convolutions each way of World Models and PlaNet, for 64×64 images."""

    SIDE = 64

    def __init__(
        self, channels: int, features: int, *, depths: Sequence[int], activation: Activation
    ) -> None:
        super().__init__(self.SIDE, channels)
        self.embedding_size = 4 * depths[3]
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([channels, *depths]):
            layers += [nn.Conv2d(inputs, outputs, 4, 2), *activate(outputs, activation, False)]
        self.encoder = nn.Sequential(*layers)
        self.widen = nn.Linear(features, self.embedding_size)
        self.seed = nn.ConvTranspose2d(self.embedding_size, depths[2], 5, 2)
        self.decoder = nn.Sequential(
            *activate(depths[2], activation, False),
            nn.ConvTranspose2d(depths[2], depths[1], 5, 2),
            *activate(depths[1], activation, False),
            nn.ConvTranspose2d(depths[1], depths[0], 6, 2),
            *activate(depths[0], activation, False),
            nn.ConvTranspose2d(depths[0], channels, 6, 2),
        )

    def encode(self, pixels: Tensor) -> Tensor:
        images = self.restore(pixels).permute(0, 3, 1, 2)
        return torch.cat([self.encoder(x).flatten(1) for x in images.split(_FRAMES_PER_BLOCK)])

    def decode(self, features: Tensor) -> Tensor:
        seeds = self.seed(self.widen(features)[..., None, None])
        blocks = [self.decoder(x) for x in seeds.split(_FRAMES_PER_BLOCK)]
        return torch.cat([block.permute(0, 2, 3, 1).flatten(1) for block in blocks])

"""What is raced, with no framework: the sizes and the data."""

import itertools
from dataclasses import dataclass

import numpy as np

RATE, BETA_1, BETA_2, EPSILON = 1e-3, 0.5, 0.999, 1e-7
MOMENTUM, NORM_EPSILON, LEAK = 0.99, 1e-3, 0.2
VOCABULARY, CLASSES = 256, 10
DCGAN_WIDTHS = (3, 64, 128, 256, 512)  # From the image to the 4x4 map.
RESNET_BLOCKS = ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1))  # Widths and strides.


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    steps: int  # In an epoch.
    example: tuple[int, ...]
    noise: int = 0  # Of a GAN.
    width: int = 0  # Of an MLP or a transformer.
    heads: int = 0
    blocks: int = 0

    @property
    def length(self) -> int:
        """Of a transformer's input. An example has one token more."""
        return self.example[0] - 1

    def examples(self) -> tuple[np.ndarray, ...]:
        count, rng = self.steps * self.batch_size, np.random.default_rng(0)
        if self.heads:
            return (rng.integers(0, VOCABULARY, (count, *self.example)),)
        values = rng.uniform(-1, 1, (count, *self.example)).astype(np.float32)
        return (values,) if self.noise else (values, rng.integers(0, CLASSES, count))

    def least_flops(self) -> float:
        """In the products that one update requires."""
        if self.heads:
            block = 12 * self.width**2 + 2 * self.length * self.width
            return 6 * self.batch_size * self.length * (self.blocks * block + self.width * VOCABULARY)
        return 2 * self.batch_size * (self._gan_products() if self.noise else _trained(_resnet_layers()))

    def _gan_products(self) -> float:
        """Where the discriminator judges each example alone, one pass back through it serves both losses."""
        generator, discriminator = self._gan_layers()
        for_the_generator = sum(discriminator[:-1]) if self.name == "dcgan" else discriminator[0]
        return _trained(generator) + 2 * _trained(discriminator) + for_the_generator

    def _gan_layers(self) -> tuple[list[int], list[int]]:
        """The multiplications of each layer, for one example."""
        if self.name == "conv":
            convolutions = [196 * 16 * 32, 49 * 16 * 32 * 64]
            return [self.noise * 3136, *convolutions[::-1]], [*convolutions, 3136]
        if self.name == "dcgan":
            pairs = enumerate(itertools.pairwise(DCGAN_WIDTHS))
            convolutions = [(32 >> index) ** 2 * 16 * narrow * wide for index, (narrow, wide) in pairs]
            return [self.noise * 8192, *convolutions[::-1]], [*convolutions, 8192]
        (size,), width = self.example, self.width
        return [self.noise * width, width * width, width * size], [size * width, width * width, width]


def _trained(layers: list[int]) -> int:
    """Forward, and back for weights and inputs. A first layer's input needs no gradient."""
    return 3 * sum(layers) - layers[0]


def _resnet_layers() -> list[int]:
    layers, side, before = [32 * 32 * 9 * 3 * 64], 32, 64
    for width, stride in RESNET_BLOCKS:
        side //= stride
        layers.append(side**2 * width * (9 * before + 9 * width + (before if stride > 1 else 0)))
        before = width
    return [*layers, before * CLASSES]


WORKLOADS = {
    each.name: each
    for each in (
        Workload("tiny", 64, 3000, (2,), noise=4, width=64),
        Workload("dense", 64, 200, (784,), noise=64, width=256),
        Workload("conv", 64, 20, (28, 28, 1), noise=64),
        Workload("transformer", 32, 20, (65,), width=64, heads=4, blocks=2),
        Workload("dcgan", 32, 4, (64, 64, 3), noise=100),
        Workload("resnet", 32, 4, (32, 32, 3)),
        Workload("gpt", 8, 4, (129,), width=384, heads=6, blocks=6),
    )
}

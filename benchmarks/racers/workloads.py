"""What is raced, with no framework: the sizes and the data."""

from dataclasses import dataclass

import numpy as np

RATE, BETA_1, BETA_2, EPSILON = 1e-3, 0.5, 0.999, 1e-7
MOMENTUM, NORM_EPSILON = 0.99, 1e-3
VOCABULARY, LENGTH, WIDTH, HEADS, BLOCKS = 256, 64, 64, 4, 2


@dataclass(frozen=True)
class Workload:
    name: str
    batch_size: int
    steps: int  # In an epoch.
    example: tuple[int, ...]
    flops: float  # In the products of one step.
    noise: int = 0
    hidden: int = 0

    def examples(self) -> np.ndarray:
        shape, rng = (self.steps * self.batch_size, *self.example), np.random.default_rng(0)
        return rng.uniform(-1, 1, shape).astype(np.float32) if self.noise else rng.integers(0, VOCABULARY, shape)


def _gan_flops(generator: list[int], discriminator: list[int]) -> float:
    """From each layer's multiplications an example. A first layer needs no gradient for noise or for real data."""
    twice = 2 * (3 * sum(discriminator) - discriminator[0])  # On fakes and on real data, for its own loss.
    return 2 * 64 * (3 * sum(generator) - generator[0] + twice + sum(discriminator))


_TINY = _gan_flops([4 * 64, 64 * 64, 64 * 2], [2 * 64, 64 * 64, 64])
_DENSE = _gan_flops([64 * 256, 256 * 256, 256 * 784], [784 * 256, 256 * 256, 256])
_CONV = _gan_flops([64 * 3136, 49 * 16 * 64 * 32, 196 * 16 * 32], [196 * 16 * 32, 49 * 16 * 32 * 64, 3136])
_TRANSFORMER = 6 * 32 * LENGTH * (BLOCKS * (12 * WIDTH**2 + 2 * LENGTH * WIDTH) + WIDTH * VOCABULARY)
WORKLOADS = {
    each.name: each
    for each in (
        Workload("tiny", 64, 3000, (2,), _TINY, noise=4, hidden=64),
        Workload("dense", 64, 200, (784,), _DENSE, noise=64, hidden=256),
        Workload("conv", 64, 20, (28, 28, 1), _CONV, noise=64),
        Workload("transformer", 32, 20, (LENGTH + 1,), _TRANSFORMER),
    )
}

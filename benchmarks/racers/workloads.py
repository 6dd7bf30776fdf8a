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
    noise: int = 0
    hidden: int = 0

    def examples(self) -> np.ndarray:
        shape, rng = (self.steps * self.batch_size, *self.example), np.random.default_rng(0)
        return rng.uniform(-1, 1, shape).astype(np.float32) if self.noise else rng.integers(0, VOCABULARY, shape)


WORKLOADS = {
    each.name: each
    for each in (
        Workload("tiny", 64, 3000, (2,), noise=4, hidden=64),
        Workload("dense", 64, 200, (784,), noise=64, hidden=256),
        Workload("conv", 64, 20, (28, 28, 1), noise=64),
        Workload("transformer", 32, 20, (LENGTH + 1,)),
    )
}

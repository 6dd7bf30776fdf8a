"""How far apart two sets of features are. All in float64, and with no square matrix of all the samples."""

from collections.abc import Iterator

import numpy as np

_BLOCK = 2**22  # The most pairs of samples to hold at once.
_TIE = 1e-12  # Squared distances count as equal within this share of the squared lengths, which covers rounding.


def frechet_distance(gap: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Between two normal distributions, from the gap between their means and from their covariances."""
    # These sum to the trace of the root of `first @ second`, and stay real and accurate where that is singular.
    shared = np.linalg.svd(_root(first).T @ _root(second), compute_uv=False).sum()
    return max(0.0, float(gap @ gap + np.trace(first) + np.trace(second) - 2 * shared))


def kernel_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The unbiased estimate of the squared MMD under the kernel `(x @ y / width + 1) ** 3`, over all pairs."""
    centre = first.mean(0)
    first, second = first - centre, second - centre
    within = _mean_kernel(first, first, centre) + _mean_kernel(second, second, centre)
    return within - 2 * _mean_kernel(first, second, centre)


def share_covered(points: np.ndarray, others: np.ndarray, neighbours: int) -> float:
    """The share of the points that are as close to one of the others as its k-th nearest neighbour is."""
    centre = others.mean(0)
    points, others = points - centre, others - centre
    # Each is its own nearest, at index 0.
    radii = [np.partition(each, neighbours)[:, neighbours].copy() for each in _squared_distances(others, others)]
    reach = np.concatenate(radii) * (1 + _TIE) + _TIE * np.square(others).sum(1)
    return sum(int((each <= reach).any(1).sum()) for each in _squared_distances(points, others)) / len(points)


def _root(covariance: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(covariance)
    return vectors * np.sqrt(values.clip(0))


def _mean_kernel(left: np.ndarray, right: np.ndarray, centre: np.ndarray) -> float:
    """Of centred features. It leaves out the largest terms that cancel in the MMD, which would drown the rest."""
    width, total = len(centre), 0.0
    base, of_left, of_right = centre @ centre / width + 1, left @ centre / width, right @ centre / width
    for rows in _blocks(left, right):
        products = left[rows] @ right.T / width
        excess = products + of_left[rows, None] + of_right  # The kernel is (base + excess) ** 3.
        kernel = 3 * base**2 * products + excess * excess * (3 * base + excess)
        total += kernel.sum() - (np.trace(kernel, rows.start) if left is right else 0)
    return total / (len(left) * (len(right) - (left is right)))


def _squared_distances(left: np.ndarray, right: np.ndarray) -> Iterator[np.ndarray]:
    lengths = np.square(right).sum(1)
    for rows in _blocks(left, right):
        yield (np.square(left[rows]).sum(1)[:, None] + lengths - 2 * left[rows] @ right.T).clip(0)


def _blocks(left: np.ndarray, right: np.ndarray) -> Iterator[slice]:
    size = max(1, _BLOCK // len(right))
    return (slice(start, start + size) for start in range(0, len(left), size))

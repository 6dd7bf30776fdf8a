"""An array as one of TensorBoard's histograms."""

from typing import Any

import numpy as np
import tensorflow as tf

_BUCKETS = 30  # As many as TensorBoard draws.
_MOST_COUNTED = 2**16  # More would not change the picture.


def histogram_of(array: np.ndarray) -> Any:
    """Of its finite entries, or None if it has none. The range is exact; a large array is counted by a sample."""
    values = array.reshape(-1)
    if values.size and not np.isfinite([values.min(), values.max()]).all():
        values = values[np.isfinite(values)]
    if not values.size:
        return None
    least, most = float(values.min()), float(values.max())
    sample = _sample_of(values).astype(np.float64)
    share, buckets = values.size / sample.size, _BUCKETS if least < most else 1
    places = ((sample - least) / ((most - least) or 1) * buckets).astype(np.int64).clip(0, buckets - 1)
    return tf.compat.v1.HistogramProto(
        min=least,
        max=most,
        num=values.size,
        sum=sample.sum() * share,
        sum_squares=np.square(sample).sum() * share,
        bucket_limit=np.linspace(least, most, buckets + 1)[1:].tolist(),
        bucket=(np.bincount(places, minlength=buckets) * share).tolist(),
    )


def _sample_of(values: np.ndarray) -> np.ndarray:
    """Evenly spaced. A stride that divides an axis would see only some of its columns."""
    stride = -(-values.size // _MOST_COUNTED)
    while np.gcd(stride, values.size) > 1:
        stride += 1
    return values[::stride]

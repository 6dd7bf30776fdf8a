"""FID, KID, precision and recall."""

from typing import Any

import keras
import numpy as np

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.spans import is_count
from stepkit.metrics.comparison import Comparison
from stepkit.metrics.distances import frechet_distance, kernel_distance, share_covered
from stepkit.metrics.summaries import Moments, Rows

_serializable = keras.saving.register_keras_serializable("stepkit")


@_serializable
class FID(Comparison):
    """The Frechet distance between the features of real and of generated samples. Lower is better.

    Call `update_state(real, generated)` with each batch, then `result()`. Kept in an attribute of a step and updated in
    its `evaluate`, it is logged as `val_<attribute>`. Figures compare only with the same extractor and sample counts.

    Args:
        extractor: A function or a model from a batch of samples to a row of features each. Or, for images in uint8 or
            in [0, 1], a name: `random`, which needs no download; `inception`, or `inception:FILE` with its weights;
            a hub name such as `hf://facebook/dinov2-small`, or a folder with such a model; or a `.keras` file.
        real: The whole real set, as an array or a source of batches. Its features are then computed once, now, and
            `update_state` needs only `generated`.
        name: The metric's name in Keras.

    Raises:
        StepkitError: The extractor is unknown or cannot be loaded, or `real` is endless or nearly empty.

    Example:
        >>> real = np.random.default_rng(0).normal(size=(500, 4))
        >>> fid = stepkit.metrics.FID(lambda x: x)
        >>> fid.update_state(real, real + 0.5)
        >>> round(float(fid.result()), 6)
        1.0
    """

    def __init__(self, extractor: Any, *, real: Any = None, name: str = "fid") -> None:
        super().__init__(extractor, real, name, Moments)

    def _measure(self, real: list[np.ndarray], generated: list[np.ndarray]) -> float:
        covariances = (scatter / (count - 1) for count, _, scatter in (real, generated))
        return frechet_distance(real[1] - generated[1], *covariances)

    def _enough(self, width: int) -> int:
        return max(super()._enough(width), width + 1)  # Or the covariance is singular.


@_serializable
class KID(Comparison):
    """The kernel distance between the features of real and of generated samples. Lower is better.

    It is used as `FID` is, and suits small sets better, since it has no bias. It is the squared MMD under the kernel
    `(x @ y / width + 1) ** 3` over all pairs, which the usual mean over random subsets estimates. It can be below 0.

    Args:
        extractor: As for `FID`.
        real: As for `FID`.
        name: The metric's name in Keras.

    Raises:
        StepkitError: As for `FID`.

    Example:
        >>> real, generated = np.random.default_rng(0).normal(size=(2, 500, 4))
        >>> kid = stepkit.metrics.KID(lambda x: x, real=real)
        >>> kid.update_state(generated=generated)
        >>> abs(float(kid.result())) < 0.05
        True
    """

    def __init__(self, extractor: Any, *, real: Any = None, name: str = "kid") -> None:
        super().__init__(extractor, real, name, Rows)

    def _measure(self, real: list[np.ndarray], generated: list[np.ndarray]) -> float:
        return kernel_distance(real[1], generated[1])


class _Coverage(Comparison):
    def __init__(self, extractor: Any, k: int, real: Any, name: str) -> None:
        if not is_count(k):
            raise StepkitError(f"k is {shown(k)}. Give a whole number of neighbours, 1 or more.")
        self.k, self._fewest = int(k), int(k) + 1
        super().__init__(extractor, real, name, Rows)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"k": self.k}


@_serializable
class Precision(_Coverage):
    """The share of generated samples that look real: that lie near a real one, in the extractor's features.

    It is used as `FID` is. It falls when samples are poor, but not when they are all alike.

    Args:
        extractor: As for `FID`.
        k: Near a sample is whatever is no further from it than its k-th nearest neighbour in its own set.
        real: As for `FID`.
        name: The metric's name in Keras.

    Raises:
        StepkitError: As for `FID`, or `k` is no whole number above 0.

    Example:
        >>> real = np.arange(200.0)[:, None]
        >>> precision = stepkit.metrics.Precision(lambda x: x)
        >>> precision.update_state(real, np.concatenate([real[:150], real[:50] + 1000]))
        >>> float(precision.result())
        0.75
    """

    def __init__(self, extractor: Any, *, k: int = 3, real: Any = None, name: str = "precision") -> None:
        super().__init__(extractor, k, real, name)

    def _measure(self, real: list[np.ndarray], generated: list[np.ndarray]) -> float:
        return share_covered(generated[1], real[1], self.k)


@_serializable
class Recall(_Coverage):
    """The share of real samples that the generator covers: that lie near a generated one, in the extractor's features.

    It is used as `FID` is. It falls when the generator leaves out a kind of sample.

    Args:
        extractor: As for `FID`.
        k: As for `Precision`.
        real: As for `FID`.
        name: The metric's name in Keras.

    Raises:
        StepkitError: As for `Precision`.

    Example:
        >>> real = np.concatenate([np.arange(100.0), np.arange(100.0) + 1000])[:, None]
        >>> recall = stepkit.metrics.Recall(lambda x: x)
        >>> recall.update_state(real, real[:100])
        >>> float(recall.result())
        0.5
    """

    def __init__(self, extractor: Any, *, k: int = 3, real: Any = None, name: str = "recall") -> None:
        super().__init__(extractor, k, real, name)

    def _measure(self, real: list[np.ndarray], generated: list[np.ndarray]) -> float:
        return share_covered(real[1], generated[1], self.k)

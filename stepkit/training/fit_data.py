"""The data arguments of `Model.fit` as a source of batches."""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from stepkit.base.errors import StepkitError
from stepkit.base.events import is_stateful
from stepkit.base.log import logger
from stepkit.base.options import Options
from stepkit.compat.in_keras import keras_training
from stepkit.compat.in_tensorflow import tf_shuffles
from stepkit.data.sources.arrays import Arrays
from stepkit.data.sources.opening import EachPass
from stepkit.data.sources.own_rows import OwnRows


@contextmanager
def refusals_of_keras() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise StepkitError(f"Keras cannot take this data: {' '.join(str(error).split())}") from None


def as_if_unread(make: Callable[[], Any], options: Options) -> Any:
    """A script's stages share their dataset, and one that is finished does not read it when the script runs again."""
    source = tf_shuffles.with_shuffles_rewound(make, options.seed)
    if isinstance(source, tf.data.Dataset) and options.run_dir and tf_shuffles.has_unseeded_shuffle(source):
        logger.warning(
            "A dataset shuffles without a seed, so a resumed run will see another order. Call "
            "keras.utils.set_random_seed(0) at the top of the script, or give shuffle a seed."
        )
    return source


@refusals_of_keras()
def source_of(
    x: Any,
    y: Any,
    sample_weight: Any,
    *,
    batch_size: int | None,
    steps: int | None,
    shuffle: bool = False,
    class_weight: Any = None,
) -> Any:
    if isinstance(x, tf.distribute.DistributedDataset):
        raise StepkitError("x is a distributed dataset. Pass the tf.data.Dataset itself: stepkit splits each batch.")
    if _is_of_grain(x):  # Keras's adapter for it is absent or broken in some versions, and adds nothing here.
        x = EachPass(lambda _, loader=x: loader)
    if isinstance(x, Arrays | EachPass | OwnRows | types.GeneratorType):
        if y is not None or sample_weight is not None or class_weight is not None:
            raise StepkitError(
                "x gives whole batches, so leave out y, sample_weight and class_weight, and put them there."
            )
        return x
    adapter = keras_training.data_adapter(x, y, sample_weight, batch_size, steps, False, class_weight)
    if isinstance(x, keras.utils.PyDataset):
        return _PyDatasetAsInFit(x, shuffle=shuffle, class_weight=class_weight)
    if isinstance(x, tf.data.Dataset):
        return adapter.get_tf_dataset()
    if (found := keras_training.dense_arrays_in(adapter)) is not None:
        return Arrays(*found, shuffle=shuffle)
    if not any(isinstance(each, tf.SparseTensor) or hasattr(each, "nnz") for each in keras.tree.flatten((x, y))):
        return EachPass(lambda _: adapter.get_numpy_iterator())  # A loader of PyTorch's.
    adapter = keras_training.data_adapter(x, y, sample_weight, batch_size, steps, shuffle, class_weight)
    return EachPass(lambda _: adapter.get_tf_dataset())


def _is_of_grain(x: Any) -> bool:
    kinds = (each for each in type(x).__mro__ if each.__module__.startswith("grain."))
    return any(each.__name__ in ("MapDataset", "IterDataset", "DataLoader") for each in kinds)


class _PyDatasetAsInFit(keras.utils.PyDataset):  # type: ignore[misc]
    """`fit` shuffles the order of the batches, weighs their classes, and hands each over as a tuple."""

    def __init__(self, inner: keras.utils.PyDataset, *, shuffle: bool, class_weight: Any) -> None:
        super().__init__(inner.workers, inner.use_multiprocessing, inner.max_queue_size)
        self._inner = inner
        self._shuffle = shuffle
        self._class_weight = class_weight
        self._order: np.ndarray | None = None
        if is_stateful(inner):
            self.get_state, self.set_state = inner.get_state, inner.set_state

    @property
    def num_batches(self) -> int | None:
        return self._inner.num_batches

    def __len__(self) -> int:
        return len(self._inner)

    def __getitem__(self, index: int) -> Any:
        batch: Any = self._inner[index if self._order is None else int(self._order[index])]
        batch = keras.tree.lists_to_tuples([batch] if isinstance(batch, np.ndarray) else batch)
        if self._class_weight is None or isinstance(batch, dict) or len(batch) == 1:
            return batch
        if len(batch) == 3:
            raise StepkitError(
                "The PyDataset gives sample weights, so leave out class_weight, or multiply it in there."
            )
        return *batch, keras_training.class_weight_to_sample_weights(batch[1], self._class_weight)

    def on_epoch_begin(self) -> None:
        self._inner.on_epoch_begin()
        if self._shuffle and self.num_batches is not None:
            self._order = np.random.permutation(self.num_batches)

    def on_epoch_end(self) -> None:
        self._inner.on_epoch_end()

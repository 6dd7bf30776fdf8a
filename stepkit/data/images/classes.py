"""Numbers the classes of labelled images."""

from dataclasses import replace
from typing import Any

import numpy as np

from stepkit.base.errors import StepkitError, suggestion
from stepkit.data.images.image_set import ImageSet, Splits, splits_to_read


def one_hot_as_numbers(splits: Splits) -> Splits:
    """All splits or none, since a small split of multi-hot labels may happen to look one-hot."""
    rows = {split: each.labels for split, each in splits.items() if each.labels is not None and each.labels.ndim == 2}
    if not all(map(_is_one_hot, rows.values())):
        return splits
    return splits | {split: replace(splits[split], labels=labels.argmax(1)) for split, labels in rows.items()}


def classes_in(splits: Splits) -> np.ndarray | None:
    """Those that training and validation see, so that the numbers do not depend on which split is asked for."""
    image_sets = (splits[each] for each in splits_to_read(splits, "train"))
    labels = [each.labels for each in image_sets if each.labels is not None and each.labels.ndim == 1]
    return np.unique(np.concatenate(labels)) if labels else None


def labels_of(
    splits: Splits, image_set: ImageSet, most: int | None, name: Any, trained: np.ndarray | None
) -> np.ndarray:
    """Whole numbers stand for themselves, and rows stay rows. Anything else is numbered in sorted order.

    A step that was `trained` on other data knows that data's classes, so names are matched with those.
    """
    if image_set.labels is None:
        raise StepkitError(f"{name} has no classes: {image_set.why_unlabelled}.")
    if image_set.labels.ndim == 2:
        return _label_rows(image_set.labels, most, name)
    own, known = np.unique(image_set.labels), classes_in(splits)
    known = own if known is None else known
    are_numbers = _are_numbers(known) and _are_numbers(own)
    if trained is not None and not are_numbers:
        return _matched(image_set.labels, trained, name)
    count = int(max(known[-1], own[-1])) + 1 if are_numbers else len(known)
    if most is not None and count > most:
        raise StepkitError(f"{name} has {count:,} classes, but the recipe is set for {most}. Pass --classes {count}.")
    if are_numbers:
        return image_set.labels.astype(np.int64)
    if not np.isin(own, known).all():
        return _matched(image_set.labels, known, name)
    return np.searchsorted(known, image_set.labels).astype(np.int64)


def _is_one_hot(rows: np.ndarray) -> bool:
    """Smoothed ones too: each row has the same high value once, and the same low value elsewhere."""
    low, high = rows.min(), rows.max()
    return bool(((rows == high).sum(1) == 1).all() and ((rows == high) | (rows == low)).all())


def _label_rows(rows: np.ndarray, most: int | None, name: Any) -> np.ndarray:
    if most is not None:
        raise StepkitError(
            f"{name} has {rows.shape[1]:,} labels for each image, which are not one-hot, but the recipe takes one "
            "class for each. Give it such labels. For multi-hot or soft labels, call stepkit.images without classes, "
            "and use a loss that takes them, such as binary_crossentropy."
        )
    return rows.astype(np.float32)


def _matched(labels: np.ndarray, trained: np.ndarray, name: Any) -> np.ndarray:
    is_numbered = _are_numbers(trained)
    numbers = {str(int(each) if is_numbered else each): each if is_numbered else at for at, each in enumerate(trained)}
    if unknown := sorted(set(map(str, labels)) - numbers.keys()):
        raise StepkitError(
            f"{name} has the class '{unknown[0]}', which the run was not trained on.{suggestion(unknown[0], numbers)} "
            f"Name each as in training: {', '.join(list(numbers)[:12])}{', ...' if len(numbers) > 12 else '.'}"
        )
    return np.array([numbers[str(each)] for each in labels], np.int64)


def _are_numbers(classes: np.ndarray) -> bool:
    return bool(classes.dtype.kind in "iuf" and classes[0] >= 0 and (classes % 1 == 0).all())

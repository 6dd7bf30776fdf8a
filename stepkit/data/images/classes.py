"""Numbers the classes of labelled images."""

from typing import Any

import numpy as np

from stepkit.base.errors import StepkitError, suggestion
from stepkit.data.images.album import Album, Splits


def classes_in(splits: Splits) -> np.ndarray | None:
    labels = [each.labels for each in splits.values() if each.labels is not None]
    return np.unique(np.concatenate(labels)) if labels else None


def class_numbers(splits: Splits, album: Album, most: int | None, name: Any, trained: np.ndarray | None) -> np.ndarray:
    """Whole numbers stand for themselves. Anything else is numbered in sorted order, over all splits.

    A step that was `trained` on other data knows that data's classes, so names are matched with those.
    """
    known = classes_in(splits)
    if album.labels is None or known is None:
        raise StepkitError(f"{name} has no classes: {album.why_unlabelled}.")
    if trained is not None and not _are_numbers(known):
        return _matched(album.labels, trained, name)
    count = int(known[-1]) + 1 if _are_numbers(known) else len(known)
    if most is not None and count > most:
        raise StepkitError(f"{name} has {count:,} classes, but the recipe is set for {most}. Pass --classes {count}.")
    return (album.labels if _are_numbers(known) else np.searchsorted(known, album.labels)).astype(np.int64)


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

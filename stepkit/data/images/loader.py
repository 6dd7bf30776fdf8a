"""`stepkit.images`, and the record of its call that `eval` and `predict` may need."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from stepkit.base.errors import StepkitError, shown
from stepkit.base.typed.spans import is_count
from stepkit.data.images.inspection import inspection_of
from stepkit.data.images.query import ImageQuery, Key, Name, Size
from stepkit.data.images.reading import read_images
from stepkit.data.sources.arrays import Arrays
from stepkit.data.sources.own_rows import OwnRows

_QUERY = "_image_query"


def images(
    name: Name | Sequence[Name] | Mapping[Key, Name],
    batch_size: int,
    *,
    split: Literal["train", "val", "test"] = "train",
    labels: bool = False,
    size: Size | Mapping[Key, Size] = None,
    channels: int | Sequence[int | None] | Mapping[Key, int | None] | None = None,
    classes: int | None = None,
    holdout: float | None = 0.0,
    drop_remainder: bool = False,
    shuffle: bool | None = None,
    masks: Key | Sequence[Key] | None = None,
) -> Arrays | OwnRows:
    """Batches of images from a named data set, a file of arrays, a folder, or folders that pair up.

    Args:
        name: `sample`, `fashion-mnist`, `mnist`, an .npz or .npy file, or a folder. A folder's subfolders are the
            classes, or they are `train` with `val`, `test` or both, and have the classes inside. A tuple or a
            dict of folders gives tuples or dicts of images, matched by their paths without the extension.
        batch_size: The images in a batch, over all devices. A batch is never larger than the data.
        split: `train`, `val` or `test`. The last two stand in for each other where the data has only one of them.
        labels: Whether a batch is `(images, labels)`. Labels are int64 class numbers, with names numbered in sorted
            order. Multi-hot and soft labels stay rows, as float32.
        size: One side, or (height, width), to which images are scaled and cropped. Default: the commonest size.
            Paired folders get the same crop, and may have a size each, in a dict by position or key.
        channels: 1 for grey or 3 for colour. Default: colour if any image has it. Paired folders may have a number
            each, in a tuple or a dict.
        classes: How many classes the step has. Data with more, or with multi-hot or soft labels, is refused.
        holdout: For data with no splits, the share that serves as `val` and `test`, and that `train` leaves out.
            It is the same images whatever the seed. With None, each split of such data is all of it.
        drop_remainder: Whether to leave out a last batch that is short.
        shuffle: Whether each pass has a new order. Default: only for `train`. Without, files come in sorted order.
        masks: The position or key of a paired folder that holds class numbers, or a list of them. Its values come as
            they are stored, and are never blended. Default: none, but in each folder after the first, an image with
            few colours is scaled without blending. `[]` turns that off.

    Returns:
        A source of uint8 `[batch, height, width, channels]`: `Arrays`, or `OwnRows` where the images would take more
        than 256 MiB and so are decoded batch by batch.

    Raises:
        StepkitError: The data cannot be found or read, lacks the split or the labels, or an argument is out of range;
            or a file of paired folders has no partner, or several.

    Example:
        >>> source = stepkit.images("sample", batch_size=32, split="val", labels=True)
        >>> pixels, labels = next(stepkit.endless(source, seed=0))
        >>> pixels.shape, labels.shape
        ((32, 28, 28, 1), (32,))
    """
    if split not in ("train", "val", "test"):
        raise StepkitError(f"There is no split named '{split}'. Use train, val or test.")
    if not is_count(batch_size):
        raise StepkitError(f"batch_size is {shown(batch_size)}. Give a whole number, 1 or more.")
    if shuffle not in (None, True, False):
        raise StepkitError(f"shuffle is {shown(shuffle)}. Give True or False.")
    query = ImageQuery(
        name, batch_size, split, labels, size, channels, classes, holdout, drop_remainder, shuffle, masks
    )
    if inspection := next(filter(None, map(inspection_of, query.names.values())), None):
        return read_images(query, inspection)
    try:
        source = read_images(query, None)
    except StepkitError as error:
        vars(error)[_QUERY] = query
        raise
    vars(source)[_QUERY] = query
    return source


def query_of(outcome: Any) -> ImageQuery | None:
    """The call of `images` that returned this source or raised this error, if it had no inspection to go by."""
    return getattr(outcome, "__dict__", {}).get(_QUERY)

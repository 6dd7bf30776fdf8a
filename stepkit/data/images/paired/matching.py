"""Matches the files of several folders by their paths, without the extension."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from stepkit.base.errors import StepkitError, listing, some_of, suggestion
from stepkit.base.log import logger
from stepkit.data.images.folders import image_files, split_folders
from stepkit.data.images.image_set import splits_to_read

_NAMED = 5  # Files in a message.


class Matches(NamedTuple):
    folder: Path  # Of the first side's files.
    first: list[Path]
    others: list[list[Path | None]]  # For each further side, the partner of each of those.


def matched_splits(folders: list[Path], split: str, *, needs_partners: bool) -> dict[str, Matches]:
    """Unless it `needs_partners`, the first folder decides alone, and a partner may be None."""
    for folder in folders if needs_partners else folders[:1]:
        _require_folder(folder)
    first, *others = (split_folders(each) if each.is_dir() else {} for each in folders)
    wanted = splits_to_read(first, split)
    for folder, found in zip(folders[1:], others, strict=True):
        if needs_partners and set(splits_to_read(found, split)) != set(wanted):
            raise StepkitError(
                f"{folders[0]} has {_in_words(folders[0], first)}, but {folder} has {_in_words(folder, found)}. "
                "Give paired folders the same subfolders, or name the folders of one split."
            )
    return {each: _matches(first[each], [found.get(each) for found in others], needs_partners) for each in wanted}


def _matches(folder: Path, others: list[Path | None], needs_partners: bool) -> Matches:
    everyone = [folder, *filter(None, others)]
    first = _by_name(folder, everyone)
    partners = [_by_name(each, everyone) if each else {} for each in others]
    for other, its in zip(others, partners, strict=True):
        lonely = [first[name] for name in first if name not in its]
        if needs_partners and its.keys() != first.keys():
            spare = [its[name] for name in its if name not in first]
            raise StepkitError(
                f"{_unmatched(lonely, other)}{_unmatched(spare, folder)}Files pair up by their path in the folder, "
                "without the extension. Rename them, or move them away."
            )
        if lonely:
            logger.warning(f"{_unmatched(lonely, other)}The step gets zeros for what is missing.")
    return Matches(folder, list(first.values()), [[its.get(name) for name in first] for its in partners])


def _by_name(folder: Path, paired: list[Path]) -> dict[tuple[str, ...], Path]:
    """macOS may store an accent apart from its letter, so names are compared and sorted in one normal form."""
    found: dict[tuple[str, ...], Path] = {}
    here = folder.resolve()
    # A partner's folder may lie inside, as `photos/masks` does.
    inner = [folder / each.relative_to(here) for each in map(Path.resolve, paired) if here in each.parents]
    for path in image_files(folder):
        if any(map(path.is_relative_to, inner)):
            continue
        name = tuple(unicodedata.normalize("NFC", each) for each in path.relative_to(folder).with_suffix("").parts)
        if found.setdefault(name, path) != path:
            raise StepkitError(
                f"{found[name]} and {path} have the same name but for the extension or the encoding of an accent, "
                "so it is not clear which belongs in the pair. Move one away."
            )
    if not found:
        raise StepkitError(f"{folder} holds no images but those of {inner[0]}. Name the folder of their partners.")
    return dict(sorted(found.items()))


def _unmatched(paths: list[Path], other: Path | None) -> str:
    if not paths:
        return ""
    where = f" in {other}" if other else ""
    return f"{some_of(paths, _NAMED)} {'has' if len(paths) == 1 else 'have'} no partner{where}. "


def _require_folder(folder: Path) -> None:
    if not folder.is_dir():
        near = "" if folder.exists() else suggestion(str(folder), map(str, folder.parent.glob("*")))
        raise StepkitError(f"There is no folder {folder}.{near} Only folders of image files can be paired.")


def _in_words(folder: Path, splits: dict[str, Path]) -> str:
    return "no splits" if splits["train"] == folder else f"the splits {listing(splits)}"

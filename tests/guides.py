"""Follows a page of the docs as a reader would, in the current folder.

| A block of | Is |
|---|---|
| `python` | saved as the file that the paragraph before it names |
| `diff` | applied to that file |
| `sh` | run |
| `text` | looked for in the output of the commands before it |
"""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from stepkit.store.manager import find_checkpoint

DOCS = Path(__file__).parents[1] / "docs"
LEFT_OUT = "..."

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)
_EXIT_CODES = {"Error: ": 2, "fault ": 1}
_NUMBER = r"-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?"
# What depends on the clock, or on how the processor rounds. Names, counts and wording must be as shown.
_VARYING = {
    rf"(?<=  )(?!step )(\w+) {_NUMBER}(?=  )": r"\1 #",  # A metric of an epoch.
    r"  \(\d.*\)$": "",  # Its time and speed.
    r"\d+ threads?": "# threads",
    r"(?<=runs/killed/checkpoints/)\d+": "#",
    r"(?<=^Resuming at step )(157, in epoch 2|314, in epoch 3|471, in epoch 4|628, in epoch 5)": "#",  # The kill.
    r"^.+, \d+ cores?(, .+)?$": "# cores",
    r"^(eager|graph|xla)( +\d\S*( [kMGT])?)+$": r"\1 #",
    r"^─+$": "─",
    r"(?<=^The peak of cpu is ).*FLOP/s": "#",
    r"(?<=^On one cached batch the fastest setting runs ).*": "#",
    r"^(Fastest: .* --plan) \w+": r"\1 #",
}


class Block(NamedTuple):
    language: str
    text: str
    file: str | None


def blocks_of(page):
    parts = _BLOCK.split(page.read_text())
    prose, languages, texts = parts[:-1:3], parts[1::3], parts[2::3]
    assert not re.search(r"```|~~~", "".join(parts[::3])), f"{page.name} has a block that these tests cannot read."
    return list(map(Block, languages, texts, map(_file_named_in, prose)))


def _file_named_in(prose):
    names = re.findall(r"`(\w+\.py)`", prose.strip().rpartition("\n\n")[2])
    return names[-1] if names else None


def never_run(blocks):
    """The code that no command runs before its file changes again, and any other block that would be passed over."""
    missed, waiting = [], {}
    for before, block in itertools.pairwise([Block("", "", None), *blocks]):
        if block.language == "sh":
            started = re.findall(r"^\s*(?:python|stepkit \w+) (\w+\.py)", block.text, re.MULTILINE)
            waiting = {name: each for name, each in waiting.items() if name not in started}
        elif block.language in ("python", "diff") and block.file:
            missed += [waiting[block.file]] if block.file in waiting else []
            waiting[block.file] = block
        elif (before.language, block.language) != ("sh", "text"):
            missed.append(block)
    return [*missed, *waiting.values()]


def follow(page, shell):
    """`shell(commands, exit_code)` runs a block, which must end with that code, and returns its output."""
    blocks = blocks_of(page)
    assert never_run(blocks) == []
    for block, after in zip(blocks, [*blocks[1:], None], strict=True):
        if block.language == "python":
            Path(block.file).write_text(block.text)
        elif block.language == "diff":
            Path(block.file).write_text(patched(Path(block.file).read_text(), block.text))
        elif block.language == "sh":
            shown = after.text if after and after.language == "text" else ""
            assert_as_shown(shell(block.text, _exit_code_of(shown)), shown)


def patched(source, diff):
    """Lines of `@@` stand between changes to different places."""
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines()
        old, new = ("".join(f"\n{line[1:]}" for line in lines if line[:1] != sign) + "\n" for sign in "+-")
        assert source.count(old) == 1, f"These lines must stand in the file once:{old}"
        source = source.replace(old, new)
    return source


def _exit_code_of(shown):
    return next((code for start, code in _EXIT_CODES.items() if f"\n{start}" in f"\n{shown}"), 0)


def assert_as_shown(output, shown):
    """Each line that is shown was printed, in that order, and no warning is left out."""
    printed = map(steady, output.splitlines())  # Each search goes on where the last one ended.
    for line in shown.splitlines():
        assert line in ("", LEFT_OUT) or steady(line) in printed, f"Shown:\n{line}\nPrinted:\n{output}"
    for warning in re.findall(r"^Warning: .*", output, re.MULTILINE):
        assert warning in shown, f"Not shown: {warning}"


def steady(line):
    for pattern, replacement in _VARYING.items():
        line = re.sub(pattern, replacement, line)
    return " ".join(line.split())


def saved_bits(run_or_checkpoint):
    _, checkpoint = find_checkpoint(Path(run_or_checkpoint))
    return {key: [part.numpy().tobytes() for part in parts] for key, parts in checkpoint.values.items()}

"""Finds the flag, option or key that was meant, where other tools call it otherwise: `learning_rate` for `lr`."""

import re
from collections.abc import Iterable

from stepkit.base.errors import suggestion

# The names in a row mean the same.
_SYNONYMS = [
    row.split()
    for row in (
        "lr learning-rate learn-rate step-size eta",
        "batch-size batch bs",
        "weight-decay wd decay",
        "epochs epoch",
        "steps iterations iters",
        "run-dir output-dir out-dir output out log-dir logdir save-dir checkpoint-dir ckpt-dir model-dir workdir",
        "data dataset data-dir data-path data-root dataroot",
        "size image-size img-size resolution",
        "latent-dim z-dim nz noise-dim latent-size",
        "devices device gpu gpus",
        "seed random-seed random-state manual-seed",
        "precision amp fp16 bf16 mixed-precision dtype",
        "fresh overwrite restart reset",
        "init-from resume-from checkpoint weights",
        "save-every save-freq save-steps save-interval checkpoint-every",
        "log-every log-freq log-steps log-interval logging-steps print-every",
        "patience early-stopping early-stop",
        "max-time time-limit timeout",
        "silence no-warn ignore-warnings suppress",
        "log logger tracker trackers report-to log-with mlflow wandb",
        "g gen generator",
        "d disc discriminator",
    )
]
_FILLERS = {"num", "n", "max", "total", "train", "initial", "base"}
_MOST_WORDS = 8


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """As `suggestion`, but by meaning first. Dashes, underscores and capitals make no difference to that."""
    choices = list(choices)
    meant = _alike(name, choices)[:3]
    return f" Did you mean {' or '.join(map(repr, meant))}?" if meant else suggestion(name, choices)


def _alike(name: str, choices: list[str]) -> list[str]:
    words = _words(name)[:_MOST_WORDS]
    if not words:
        return []
    terms = _terms(words)
    tests = (
        lambda its: its == words,
        lambda its: sorted(_terms(its)) == sorted(terms),
        lambda its: _are_initials(its, words) or _are_initials(words, its),
        lambda its: set(terms) < set(_terms(its)),  # --lr, where there are --g-lr and --d-lr.
        lambda its: "lr" in terms and _terms(its) == ["lr"],  # And the other way round.
    )
    found = ([each for each in choices if fits(_words(each))] for fits in tests)
    return next(filter(None, found), [])


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name).lower())


def _terms(words: list[str]) -> list[str]:
    """With each longest run of words that has synonyms in its usual form, and without words that add nothing."""
    if not words:
        return []
    for end in range(len(words), 0, -1):
        if row := next((each for each in _SYNONYMS if "-".join(words[:end]) in each), None):
            return [row[0], *_terms(words[end:])]
    return [*([] if words[0] in _FILLERS and words[1:] else words[:1]), *_terms(words[1:])]


def _are_initials(short: list[str], long: list[str]) -> bool:
    return len(long) > 1 and short == ["".join(word[0] for word in long)]

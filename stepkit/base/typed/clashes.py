"""Who gets a flag when a field of the recipe's config has the name of one of stepkit's.

The field does, so that a new option breaks no recipe. `--options.NAME` and `--config.NAME` always reach either.
"""

import sys
from collections.abc import Collection, Iterable

# Scripts rely on these whatever their config's fields are called. A new flag must not join them.
_NEVER_YIELDED = ("help", "json", "out", "which", "rounds", "seconds", "profile", "batch_size")


def is_yielded(name: str, fields: Collection[str]) -> bool:
    """Whether one of the config's `fields` takes stepkit's flag of this name, or its --no- form."""
    return name not in _NEVER_YIELDED and (name in fields or f"no_{name}" in fields)


def flag_of(name: str, fields: Collection[str] = ()) -> str:
    """How to type stepkit's flag of this name beside a config with these fields."""
    return ("--options." if is_yielded(name, fields) else "--") + name.replace("_", "-")


def explain_clashes(names: Iterable[str], fields: Collection[str]) -> None:
    """At each start, since stepkit's messages and docs name the plain flags."""
    for name in dict.fromkeys(["help", *names]):
        plain = flag_of(name)
        if is_yielded(name, fields):
            taken = flag_of(name if name in fields else f"no_{name}")
            print(
                f"Note: {taken} sets the recipe's config. stepkit's own {plain} is {flag_of(name, fields)}.",
                file=sys.stderr,
            )
        elif name in fields and name != "batch_size":  # That flag of bench's sets the field.
            explain_own_flag(name)


def explain_own_flag(name: str) -> None:
    """For a flag that stays stepkit's, though a field of the config has its name."""
    plain = flag_of(name)
    print(f"Note: {plain} is stepkit's own. The config's field is --config.{plain[2:]}.", file=sys.stderr)

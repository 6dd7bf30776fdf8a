"""The one way in which flags are parsed: tyro makes them of a dataclass's fields, and their help of its comments."""

import copy
import dataclasses
import io
import re
import sys
import typing
from collections.abc import Collection, Sequence
from contextlib import redirect_stderr
from typing import Annotated, Any, TypeVar

import tyro

from stepkit.base.errors import StepkitError, readable, shown
from stepkit.base.typed.clashes import explain_clashes, flag_of, is_yielded
from stepkit.base.typed.limits import MAX_DIGITS, check_path_length
from stepkit.base.typed.spellings import did_you_mean

Flags = TypeVar("Flags")
Switch = tyro.conf.FlagCreatePairsOff[bool]  # A flag with no --no- form.
RecipeName = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RECIPE")]

_LONG_NUMBER = re.compile(rf"(--[\w.-]+=)?[-+]?[\d_]{{{MAX_DIGITS + 1},}}(\.\d*)?")


def parse_all(kind: type[Flags], arguments: Sequence[str], *, prog: str, abbreviated: bool = False) -> Flags:
    """For a command that has only its own flags. With `abbreviated`, the start of a flag will do."""
    spellings = [kind, _respelled(kind, _abbreviations(kind))] if abbreviated else [kind]
    parsed, unknown = parse_with_tyro(spellings, arguments, prog=prog)
    refuse_unknown(unknown, [flag_of(name.rstrip("_")) for name in flag_names(kind)], prog)
    return parsed


def parse_command(
    kind: type[Flags], arguments: Sequence[str], fields: Collection[str], *, prog: str, also: Sequence[str] = ()
) -> tuple[Flags, list[str]]:
    """A command's own flags beside a config with these fields, and the arguments that are left for the recipe.

    `also` names the flags of stepkit's that may be among those.
    """
    explain_clashes([*flag_names(kind), *also], fields)
    return parse_with_tyro(spellings_beside(kind, fields), arguments, prog=prog)


def first_operand(kind: type[Any], arguments: Sequence[str], *, prog: str) -> str:
    """The RECIPE or RUN. It comes before the flags can be judged, since its config may take some of their names."""
    name = dataclasses.fields(kind)[0].name
    try:
        operand = getattr(_parse_quietly(kind, arguments, return_unknown_args=True)[0], name)
    except SystemExit as stop:
        may_clash = stop.code and arguments and not arguments[0].startswith("-")
        operand = arguments[0] if may_clash else getattr(parse_command(kind, arguments, (), prog=prog)[0], name)
    check_path_length(name.upper(), operand)
    return str(operand)


def parse_with_tyro(spellings: Sequence[Any], arguments: Sequence[str], *, prog: str, **settings: Any) -> Any:
    """The values and the unknown arguments. The last of the `spellings` parses, and the first is in the help."""
    for each in filter(_LONG_NUMBER.fullmatch, arguments):
        raise StepkitError(f"{shown(each)} has more than {MAX_DIGITS} digits. Give a smaller number.")
    settings |= {"prog": readable(prog), "return_unknown_args": True}
    try:
        return _parse_quietly(spellings[-1], arguments, **settings)
    except SystemExit:
        # Once more, aloud. tyro quotes a wrong value as it is, however long it is and whatever it holds.
        for spelling in spellings:
            tyro.cli(spelling, args=list(map(readable, arguments)), **settings)
    raise StepkitError(f"A flag's value is too long, or holds a control character. For what fits: {prog} --help")


def _parse_quietly(kind: Any, arguments: Sequence[str], **settings: Any) -> Any:
    with redirect_stderr(io.StringIO()) as said:  # tyro prints a wrong value despite console_outputs.
        parsed = tyro.cli(kind, args=arguments, console_outputs=False, **settings)
    sys.stderr.write(said.getvalue())
    return parsed


def refuse_unknown(unknown: Sequence[str], flags: Collection[str], prog: str) -> None:
    if not unknown:
        return
    word = next((each for each in unknown if re.match("--|-[a-zA-Z]", each)), None)
    if word is None:
        raise StepkitError(f"{shown(unknown[0])} belongs to no flag. For all of them: {prog} --help")
    flag = word.partition("=")[0].replace("_", "-")
    if flag in flags:  # As beside a field that is one of several dataclasses.
        raise StepkitError(
            f"{flag} is out of place. A choice such as optimizer:adam stands after the other flags and before "
            f"its own. For all of them: {prog} --help"
        )
    raise StepkitError(f"There is no flag {flag}.{did_you_mean(flag, flags)} For all of them: {prog} --help")


def spellings_beside(kind: type[Any], fields: Collection[str]) -> list[Any]:
    """`kind` with `--options.NAME` for the flags that the config's `fields` take, and then for all its flags."""
    names = {name: f"options.{name}" for name in flag_names(kind)}
    renamed = {name: tyro.conf.arg(name=long) for name, long in names.items() if is_yielded(name, fields)}
    aliased = {name: tyro.conf.arg(aliases=[flag_of(long)]) for name, long in names.items()}
    # A nested field that is called options has flags of that form itself.
    return [_respelled(kind, renamed), _respelled(kind, renamed if "options" in fields else aliased | renamed)]


def _respelled(kind: type[Any], changes: dict[str, Any]) -> Any:
    """A subclass whose fields have these annotations too."""

    class Respelled(kind):  # type: ignore[misc]  # Written out, since tyro finds no comments for a generated class.
        __doc__ = kind.__doc__

        def __post_init__(self) -> None:
            """The values are checked once those of the flags and the file are put together."""

    hints = typing.get_type_hints(kind, include_extras=True)
    Respelled.__annotations__ = {name: Annotated[hints[name], change] for name, change in changes.items()}
    for field in dataclasses.fields(kind):
        if field.name in changes:
            setattr(Respelled, field.name, copy.copy(field))
    return dataclasses.dataclass(frozen=True)(Respelled)


def _abbreviations(kind: type[Any]) -> dict[str, Any]:
    flags = {name: flag_of(name.rstrip("_")) for name in flag_names(kind)}
    return {name: tyro.conf.arg(aliases=[flag[:end] for end in range(3, len(flag))]) for name, flag in flags.items()}


def flag_names(kind: type[Any]) -> list[str]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return [name for name, hint in hints.items() if tyro.conf.Positional not in getattr(hint, "__metadata__", ())]

"""Which saved model, optimizer or variable each of a step's is restored from."""

from stepkit.base.errors import StepkitError, listing, suggestion
from stepkit.base.selection import Selection
from stepkit.step.state.inventory import Owner

SELECTABLE = ("models", "optimizers", "variables")

_KINDS_OF = {"all": SELECTABLE, "models": ("models", "variables"), "optimizers": ("optimizers",)}


class Misfit(StepkitError):
    """The step is built otherwise than the one that was saved."""


def source_of(owner: Owner, selection: Selection) -> Owner | None:
    if owner.name in selection.names:
        return Owner(owner.kind, selection.names[owner.name])
    return owner if any(owner.kind in _KINDS_OF[group] for group in selection.groups) else None


def names(owners: set[Owner]) -> set[str]:
    return {owner.name for owner in owners if owner.kind in SELECTABLE}


def check_selection(selection: Selection, own: set[Owner], saved: set[Owner], where: str) -> None:
    for name, saved_name in selection.names.items():
        kinds = [kind for kind in SELECTABLE if Owner(kind, name) in own]
        if any(Owner(kind, saved_name) in saved for kind in kinds):
            continue
        if not kinds and saved_name in names(own) and name in names(saved):
            raise StepkitError(f"In --restore the step's own name comes first. Write {saved_name}={name}.")
        if not kinds and saved_name in names(saved):
            raise StepkitError(
                f"The step has nothing named '{name}'. It has: {listing(names(own))}. "
                f"Pass one of those to --restore, as in NAME={saved_name}."
            )
        what = kinds[0].removesuffix("s") if kinds else "model, optimizer or variable"
        held = {owner.name for owner in saved if owner.kind in (kinds or SELECTABLE)}
        raise StepkitError(
            f"{where} holds no {what} named '{saved_name}'. It has: {listing(held)}. "
            f"Pass one of those to --restore.{suggestion(saved_name, held)}"
        )
    if names(own) and not any(source_of(owner, selection) in saved for owner in own):
        raise StepkitError(
            f"{where} holds nothing that --restore {selection} would take. It has: {listing(names(saved))}, and "
            f"the step has: {listing(names(own))}. Pair them by name, as in --restore STEP_NAME=SAVED_NAME."
        )


def check_same_parts(own: set[Owner], saved: set[Owner], where: str) -> None:
    """A run that continues must not lose a model, or start one anew, without being told to."""
    for owner in sorted(own ^ saved):
        if owner.kind in SELECTABLE:
            what = f"{owner.kind.removesuffix('s')} named '{owner.name}'"
            cause = f"holds no {what}" if owner in own else f"holds a {what}, and the step has none"
            raise Misfit(
                f"{where} {cause}. It has: {listing(names(saved))}. Say what to take with --restore "
                "(NEW=OLD after a renaming), or pass --allow-changes to take all that matches."
            )

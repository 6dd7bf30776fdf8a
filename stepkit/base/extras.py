"""Imports what only an extra installs."""

import importlib
import importlib.util
from types import ModuleType

from stepkit.base.errors import StepkitError


def how_to_install(requirement: str) -> str:
    return f'Run: pip install "{requirement}"'


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StepkitError(
            f"{needed_by} needs {module}, which cannot be imported ({str(error).rstrip('.')}). "
            + how_to_install(f"stepkit[{extra}]")
        ) from None


def require_extra(package: str, extra: str, needed_by: str) -> None:
    """Without importing it. A mere folder of that name, as W&B makes for its runs, does not count."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise StepkitError(
            f"{needed_by} needs {package}, which is not installed. {how_to_install(f'stepkit[{extra}]')}"
        )

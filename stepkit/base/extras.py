"""Imports what only an extra installs."""

import importlib
from types import ModuleType

from stepkit.base.errors import StepkitError


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise StepkitError(
            f"{needed_by} needs {module}, which cannot be imported ({str(error).rstrip('.')}). "
            f'Run: pip install "stepkit[{extra}]"'
        ) from None

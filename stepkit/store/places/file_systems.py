"""Opens the file system of a URL with fsspec, and puts its failures into words."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepkit.base.errors import RunFailed, StepkitError, suggestion
from stepkit.base.extras import how_to_install
from stepkit.base.urls import without_secrets, without_secrets_of

_PACKAGES = {
    **dict.fromkeys(("s3", "s3a"), "stepkit[s3]"),
    **dict.fromkeys(("gs", "gcs"), "gcsfs"),
    **dict.fromkeys(("abfs", "az"), "adlfs"),
    **dict.fromkeys(("http", "https"), "fsspec[http]"),
    **dict.fromkeys(("sftp", "ssh"), "fsspec[sftp]"),
    "hdfs": "fsspec[hdfs]",
    "smb": "fsspec[smb]",
}


class StoreError(StepkitError):
    """A store gave no answer that can be trusted, so nothing follows about what it holds."""


class Unreachable(StoreError, RunFailed):
    """It may pass, so a scheduler should try again."""


def open_file_system(url: str) -> tuple[Any, str]:
    """A connection of its own, and the URL's path on it."""
    scheme = url.partition("://")[0].rpartition("::")[2]
    if "cache::" in url:
        raise StoreError(f"{url} goes through a cache, which would hide what changes. Give the URL without it.")
    try:
        import fsspec

        if scheme not in (known := fsspec.available_protocols()) and scheme not in fsspec.registry:
            raise StoreError(
                f"{url} names the file system '{scheme}', which fsspec does not know.{suggestion(scheme, known)} "
                "Correct it, or install the package that provides it."
            )
        with explained(url, passing=(ImportError,)):
            return fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except ImportError as error:
        fix = how_to_install(_PACKAGES.get(scheme, "stepkit[remote]"))
        raise StoreError(f"{url} needs a package that is not installed ({str(error).rstrip('.')}). {fix}") from None


@contextmanager
def explained(url: str, passing: tuple[type[Exception], ...] = (), name: str = "") -> Iterator[None]:
    """Each file system has errors of its own. None is chained, since it may quote a secret."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (StepkitError, *passing)):
            raise
        cause = " ".join(without_secrets_of(url, str(error) or type(error).__name__).split()).rstrip(".")
        name, kind = name or without_secrets(url), type(error).__name__
        if isinstance(error, PermissionError) or "Credential" in kind:
            raise StoreError(f"{name} refuses access: {cause}. Check the keys, and what they may do there.") from None
        if isinstance(error, FileNotFoundError | ValueError) or "Validation" in kind:
            raise StoreError(
                f"{name} cannot be used: {cause}. Check the URL and the endpoint. Keys belong in the environment."
            ) from None
        if isinstance(error, NotImplementedError):
            raise StoreError(f"{name} is on a file system that cannot do this. Choose one that takes writes.") from None
        raise Unreachable(f"{name} cannot be reached: {cause}. Check the endpoint and the network.") from None

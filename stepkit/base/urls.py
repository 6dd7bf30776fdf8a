"""Tells a URL from a path, and keeps its secrets out of whatever is shown or stored."""

import os
import re
from urllib.parse import unquote

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_COLLAPSED = re.compile(r"[a-z][a-z0-9]+:(?=/[^/])")
# A password may hold a slash, as AWS's keys do. Digits up to a slash are a port.
_LOGIN = re.compile(r"(?<=\w:/)(/?)([^\s/:@]*:(?!\d{2,5}/)\S*|[^\s/]+)@")
_QUERY = re.compile(r"(\w://[^\s?]*\?)(\S*[^\s.,:;'\")])")
_HIDDEN = "***"


class Url(str):
    """A URL that opens as it is, and displays without its secrets."""

    def __repr__(self) -> str:
        return repr(without_secrets(self))


def is_url(value: object) -> bool:
    return _URL.match(str(value)) is not None


def is_collapsed_url(value: object) -> bool:
    """As `Path("s3://bucket")` is, unless there really is a folder of that name."""
    match = _COLLAPSED.match(str(value))
    return match is not None and not os.path.lexists(match[0])


def without_secrets(text: str) -> str:
    """The text, with the login and the query of each URL in it hidden."""
    return _QUERY.sub(rf"\1{_HIDDEN}", _LOGIN.sub(rf"\1{_HIDDEN}@", text))


def without_secrets_of(url: str, text: str) -> str:
    """For a text that may quote any part of the URL, as a library's error or a recipe's source does."""
    logins = [match[2].partition(":")[2] or match[2] for match in _LOGIN.finditer(url)]
    secrets = {form for each in (*logins, *(match[2] for match in _QUERY.finditer(url))) for form in _forms(each)}
    text = text.replace(url, without_secrets(url))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _HIDDEN)
    return text


def _forms(secret: str) -> list[str]:
    """Short pieces are left, since they would match ordinary words."""
    return [each for each in (secret, unquote(secret), *re.split("[/&]", secret)) if len(each) > 5]

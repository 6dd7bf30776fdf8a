"""Changes state that the whole process shares for a while, and gives it back as it was, whatever other threads do."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class _Loan:
    before: Any


_lock = threading.RLock()
_loans: dict[Hashable, list[_Loan]] = defaultdict(list)


@contextmanager
def borrowing(name: Hashable, read: Callable[[], Any], write: Callable[[Any], object]) -> Iterator[None]:
    """Puts back what `read` gave. If a later borrower is still at work, that duty passes to it."""
    with _lock:
        loans, own = _loans[name], _Loan(read())
        loans.append(own)
    try:
        yield
    finally:
        with _lock:
            index = loans.index(own)
            del loans[index]
            if index < len(loans):
                loans[index].before = own.before
            else:
                write(own.before)


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replaces an attribute of a class or a module. Threads that overlap must give equivalent values."""
    with borrowing((owner, name), lambda: getattr(owner, name), lambda before: setattr(owner, name, before)):
        setattr(owner, name, value)
        yield

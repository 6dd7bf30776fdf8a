"""Reads a source by index: in turn, or in the threads or processes that a `PyDataset` asks for."""

import atexit
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import keras

from stepkit.base.errors import RunFailed
from stepkit.base.log import logger
from stepkit.base.process.signals import pause_signals
from stepkit.compat.in_tensorflow import tf_runtime
from stepkit.data.batches import on_host
from stepkit.data.sources.generators import Generators

_FORKS = sys.platform == "linux"  # A fork pickles nothing.


class _UsesTensorFlow(BaseException):
    """No `except Exception` of a source's may swallow it."""


def batches_by_index(
    source: Any, first: int, length: int | None, seed: int, *, in_turn: bool
) -> Generator[Any, None, None]:
    indices = range(first, sys.maxsize if length is None else length)
    workers = getattr(source, "workers", 1) if isinstance(source, keras.utils.PyDataset) and not in_turn else 0
    if workers > 0 and getattr(source, "use_multiprocessing", False):
        indices = yield from _in_processes(source, indices, seed)
    if workers > 1:
        yield from _in_threads(source, indices)
    else:
        yield from (source[index] for index in indices)


def _in_threads(source: keras.utils.PyDataset, indices: Iterable[int]) -> Iterator[Any]:
    pool = ThreadPoolExecutor(source.workers)
    loading: deque[Future[Any]] = deque()
    try:
        for index in indices:
            loading.append(pool.submit(source.__getitem__, index))
            if len(loading) > max(source.workers, source.max_queue_size):
                yield loading.popleft().result()
        while loading:
            yield loading.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _in_processes(source: keras.utils.PyDataset, indices: range, seed: int) -> Generator[Any, None, range]:
    """They start with each pass, so that they see what `on_epoch_end` has changed. Each holds one batch at most.

    Gives the indices that they cannot load.
    """
    with ExitStack() as stack:
        count = min(source.workers, len(indices))
        workers = [_started(source, indices[number::count], seed, stack) for number in range(count)]
        for index, (process, pipe) in zip(indices, itertools.cycle(workers)):
            try:
                batch, error = pipe.recv()
            except (EOFError, OSError):
                process.join()
                raise RunFailed(
                    f"The process that was loading batch {index} has ended with code {process.exitcode}. It may have "
                    "run out of memory: lower the PyDataset's workers. To debug it, set use_multiprocessing=False."
                ) from None
            if isinstance(error, _UsesTensorFlow):
                logger.warning(
                    "The PyDataset uses TensorFlow, which cannot run in a forked process, so it is loaded without "
                    "processes. Set use_multiprocessing=False, or load with NumPy alone."
                )
                return range(index, indices.stop)
            if error is not None:
                raise error
            yield batch
    return range(0)


def _started(source: Any, indices: range, seed: int, stack: ExitStack) -> tuple[Any, Connection]:
    context: Any = multiprocessing.get_context("fork" if _FORKS else None)
    pipe, its_end = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(source, indices, seed, its_end), daemon=True)
    with its_end, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)  # Of TensorFlow's threads, which it leaves be.
        process.start()
    atexit.register(process.kill)  # Python's exit would send SIGTERM, which it ignores, and wait for ever.
    stack.callback(atexit.unregister, process.kill)
    for undo in (pipe.close, process.join, process.kill):
        stack.callback(undo)
    return process, pipe


def _serve(source: Any, indices: range, seed: int, pipe: Connection) -> None:
    """Each batch has random states of its own. Copies of the parent's would give every worker the same draws."""
    for each in (signal.SIGINT, *pause_signals()):
        signal.signal(each, signal.SIG_IGN)  # A whole job is signalled, and the parent has yet to save.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    generators = Generators(source)
    if _FORKS:
        tf_runtime.replace_running_ops(_refuse)
    for index in indices:
        generators.seed(seed, index)
        try:
            pipe.send((on_host(source[index], copy=False), None))
        except (Exception, _UsesTensorFlow) as error:
            pipe.send((None, _portable(error)))
            return


def _refuse(*_: Any) -> NoReturn:
    raise _UsesTensorFlow


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _portable(error: BaseException) -> BaseException:
    """With its frames as a note, since they stay behind."""
    frames = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In the process that loaded the batch:\n{frames}")
    return copy

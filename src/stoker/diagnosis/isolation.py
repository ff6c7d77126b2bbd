"""Runs an experiment in a forked process, where it can hang, crash or change state harmlessly.

On systems other than Linux it runs on a thread instead.
"""

import faulthandler
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import psutil
import torch

from stoker.batch import generators
from stoker.diagnosis import user_lines
from stoker.diagnosis.user_lines import Line
from stoker.loader.workers.processes import raised_on_starting

Result = TypeVar("Result")

CAN_FORK = sys.platform == "linux"


@dataclass(frozen=True)
class ExperimentFailure:
    """Describes how an experiment failed.

    `kind` is "raises" or "hangs". `starting` says that workers could not be started.
    """

    kind: str
    text: str
    line: Line | None = None
    starting: bool = False


def isolated(work: Callable[[], Result], timeout: float) -> Result | ExperimentFailure:
    """Returns the result of `work`, or an `ExperimentFailure` if it raises or times out."""
    return _in_fork(work, timeout) if CAN_FORK else _on_thread(work, timeout)


def _on_thread(work: Callable[[], Result], timeout: float) -> Result | ExperimentFailure:
    """Runs `work` on a daemon thread, which is abandoned if it hangs."""
    outcomes: SimpleQueue[Result | ExperimentFailure] = SimpleQueue()
    thread = threading.Thread(target=lambda: outcomes.put(_attempt(work)), daemon=True)
    with generators.preserve_rng_state():
        thread.start()
        try:
            return outcomes.get(timeout=timeout)
        except Empty:
            return _describe_hang(thread, timeout)


def _in_fork(work: Callable[[], Result], timeout: float) -> Result | ExperimentFailure:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    method = multiprocessing.get_start_method(allow_none=True)
    child = context.Process(target=_run_in_child, args=(work, sender, timeout, method))
    with _file_positions_kept(), receiver:
        with sender, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child.start()
        try:
            # The extra half second lets the child report the line at which it hangs.
            if multiprocessing.connection.wait([receiver, child.sentinel], timeout + 0.5):
                return receiver.recv() if receiver.poll() else _describe_death(child)
            return ExperimentFailure("hangs", f"nothing came in {timeout:.1f} s")
        except EOFError:
            return _describe_death(child)
        finally:
            with suppress(OSError):  # it leads a group, which its workers are in
                assert child.pid
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.join()


def _describe_death(child: Any) -> ExperimentFailure:
    child.join(1)
    return ExperimentFailure(
        "raises", f"the process that ran it died with exit code {child.exitcode}"
    )


def _run_in_child(work: Callable[[], Any], sender: Any, timeout: float, method: str | None) -> None:
    """Runs `work` in the child with its output silenced, and sends the outcome to the parent."""
    os.setpgid(0, 0)
    # Forking has made "fork" the default here, but workers must start as they do for the user. A
    # fork server of the parent's cannot be used, since it is no child of this process.
    multiprocessing.set_start_method(method, force=True)
    if server := sys.modules.get("multiprocessing.forkserver"):
        server._forkserver._forkserver_pid = None
    torch.set_num_threads(1)  # as in PyTorch's workers: OpenMP's threads do not survive a fork
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    faulthandler.disable()
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    main = threading.current_thread()
    sending = threading.Lock()

    def send(outcome: Any) -> None:
        # The timer and the main thread may both get here. The first holds the lock while it sleeps,
        # so that their messages cannot interleave.
        with sending:
            sender.send(outcome)
            time.sleep(60)  # until the parent ends the group

    threading.Timer(timeout, lambda: send(_describe_hang(main, timeout))).start()
    send(_attempt(work))


def _attempt(work: Callable[[], Result]) -> Result | ExperimentFailure:
    try:
        return work()
    except BaseException as error:
        starting = raised_on_starting(error) or "could not start" in str(error)
        return ExperimentFailure("raises", _last_line(error), user_lines.raised_at(error), starting)


def _last_line(error: BaseException) -> str:
    """The error's type and message. One from a worker has a whole traceback before these."""
    lines = str(error).strip().splitlines()
    last = lines[-1] if lines else ""
    prefix = f"{type(error).__name__}:"
    return last if last.startswith(prefix) else f"{prefix} {last}"


def _describe_hang(thread: threading.Thread, timeout: float) -> ExperimentFailure:
    frame = sys._current_frames().get(thread.ident or 0)
    return ExperimentFailure(
        "hangs", f"no batch came in {timeout:.1f} s", user_lines.leading_to(frame)
    )


@contextmanager
def _file_positions_kept() -> Iterator[None]:
    """Restores the offsets of files open for reading, which a forked child shares and may move."""
    files = [file for file in psutil.Process().open_files() if file.mode == "r"]
    try:
        yield
    finally:
        for file in files:
            with suppress(OSError):
                # The descriptor may have been closed, and reused for another file.
                if os.path.samestat(os.fstat(file.fd), os.stat(file.path)):  # noqa: TID251
                    os.lseek(file.fd, file.position, os.SEEK_SET)

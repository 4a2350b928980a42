"""Where a campaign's workers run: in child processes, or behind pytest-xdist's gateways."""

import json
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import torch

from kvcanary import environment, validation

from .search import work
from .suite import Job, SuiteMaker


class Worker(Protocol):
    def messages(self) -> Iterator[list[Any]]:
        """Those that have arrived. The last of all is ["ended", how]."""

    def stop(self) -> None: ...


def _work_as_child(make_suite: SuiteMaker, job: Job, gpu: int | None, connection: Connection) -> None:
    def leave_with_the_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the parent too
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    if gpu is not None:
        environment.take_gpu(gpu)
    work(make_suite, job, lambda *message: connection.send_bytes(json.dumps(message).encode()))


class Child:
    """Forked where that is safe, since importing torch again takes seconds."""

    def __init__(self, make_suite: SuiteMaker, job: Job, gpu: int | None) -> None:
        forks = sys.platform == "linux" and not torch.cuda.is_initialized()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self._connection, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_work_as_child, args=(make_suite, job, gpu, theirs))
        self._process.start()
        theirs.close()

    def messages(self) -> Iterator[list[Any]]:
        gone = not self._process.is_alive()  # its own children may keep the pipe open
        try:
            while self._connection.poll():
                yield json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            gone = True
        if gone:
            self._process.join(5)
            code = self._process.exitcode or 0
            yield ["ended", f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"]

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def serve(channel: Any) -> None:
    """A gateway's end. It looks at its own machine's GPUs."""
    module, name, fields = json.loads(channel.receive())
    environment.use_one_thread()
    if seats := environment.gpu_seats(environment.free_gpu_memory()):
        environment.take_gpu(seats[fields["index"] % len(seats)])
    work(getattr(import_module(module), name), Job(**fields), lambda *message: channel.send(json.dumps(message)))


class Gateway:
    def __init__(self, make_suite: SuiteMaker, job: Job, spec: str) -> None:
        import execnet

        self._group, self._arrived = execnet.Group(), SimpleQueue[str | None]()
        try:
            self._channel = self._group.makegateway(spec).remote_exec(f"from {__name__} import serve; serve(channel)")
            self._channel.setcallback(self._arrived.put, endmarker=None)
            self._channel.send(json.dumps([make_suite.__module__, make_suite.__name__, asdict(job)]))
        except Exception as error:
            self._group.terminate(timeout=1)
            raise validation.error(f"the gateway {spec!r} cannot be started: {type(error).__name__}: {error}") from None

    def messages(self) -> Iterator[list[Any]]:
        with suppress(Empty):
            while (text := self._arrived.get_nowait()) is not None:
                yield json.loads(text)
            try:
                self._channel.waitclose(5)
                yield ["ended", "closed its gateway"]
            except Exception as error:
                yield ["ended", f"lost its gateway: {(str(error) or repr(error)).strip().splitlines()[-1]}"]

    def stop(self) -> None:
        self._group.terminate(timeout=1)


def gateway_specs(given: Sequence[str]) -> list[str]:
    """As for pytest-xdist, `3*SPEC` is three of SPEC."""
    if given and find_spec("execnet") is None:
        raise validation.error("--tx needs pytest-xdist: install kvcanary with the extra [parallel]")
    parts = [each.partition("*") for each in given]
    repeats = [(times, spec) if times.isdecimal() else ("1", times + star + spec) for times, star, spec in parts]
    if sum(int(times) for times, _ in repeats) > environment.MAX_WORKERS:
        raise validation.error(f"--tx may start at most {environment.MAX_WORKERS} workers")
    return [spec for times, spec in repeats for _ in range(int(times))]

"""Where a campaign's workers run: in child processes, or behind pytest-xdist's gateways."""

import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import psutil
import torch
from pydantic import TypeAdapter

from kvcanary import environment, validation

from .messages import Ended, Message, from_json, to_json
from .search import work
from .suite import SuiteMaker, WorkerConfig

# A worker that talks without pause is heard for only so many messages at a time, so that the others get their turn.
_MESSAGES_A_TURN = 1000
_STANDARD_ERROR = 2


class Worker(Protocol):
    is_local: bool  # whether the `IdleClock` sees it

    def messages(self) -> Iterator[Message]:
        """Those that have arrived. The last of all is `Ended`."""

    def show_stack(self) -> None:
        """Have the worker write its Python stack to standard error, if it can."""

    def close(self) -> None: ...


def _kill_descendants(pid: int) -> None:
    """Processes that the code under test has started would live on, and keep the command's output open."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


class IdleClock:
    """Says how long it is since any process under this one computed. One worker may be waiting for another's work."""

    _SAMPLE_SECONDS = 1
    _LEAST_CPU_SECONDS = 0.1  # a process that only polls uses less than this for a long time

    def __init__(self) -> None:
        self._sampled_at = self._busy_at = time.monotonic()
        self._cpu_seconds = 0.0

    def seconds(self) -> float:
        now = time.monotonic()
        if now > self._sampled_at + self._SAMPLE_SECONDS:
            self._sampled_at, total = now, 0.0
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    times = process.cpu_times()
                    total += times.user + times.system + times.children_user + times.children_system
            if abs(total - self._cpu_seconds) >= self._LEAST_CPU_SECONDS:
                self._busy_at, self._cpu_seconds = now, total
        return self._sampled_at - self._busy_at


def _work_as_child(make_suite: SuiteMaker, config: WorkerConfig, gpu: int | None, connection: Connection) -> None:
    def leave_with_the_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        _kill_descendants(os.getpid())
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the parent too
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, _STANDARD_ERROR, all_threads=False)
    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    if gpu is not None:
        environment.take_gpu(gpu)
    try:
        work(make_suite, config, lambda message: connection.send_bytes(to_json(message).encode()))
    except SystemExit as leaving:  # Python would wait for the target's threads before it left
        _kill_descendants(os.getpid())
        os._exit(leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None))
    _kill_descendants(os.getpid())


class ChildWorker:
    """Forked where that is safe, since importing torch again takes seconds."""

    is_local = True

    def __init__(self, make_suite: SuiteMaker, config: WorkerConfig, gpu: int | None) -> None:
        forks = sys.platform == "linux" and not torch.cuda.is_initialized()
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self._connection, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_work_as_child, args=(make_suite, config, gpu, theirs))
        self._process.start()
        theirs.close()

    def messages(self) -> Iterator[Message]:
        gone = not self._process.is_alive()  # its own children may keep the pipe open
        try:
            for _ in range(_MESSAGES_A_TURN):
                if not self._connection.poll():
                    break
                yield from_json(self._connection.recv_bytes())
            else:
                return
        except (EOFError, OSError):
            gone = True
        if gone:
            self._process.join(5)
            code = self._process.exitcode or 0
            yield Ended(f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}")

    def show_stack(self) -> None:
        if sys.platform != "win32" and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGUSR1)
            self._process.join(0.2)  # time for it to write

    def close(self) -> None:
        if self._process.is_alive():
            _kill_descendants(self._process.pid)
        self._process.kill()
        self._process.join()
        self._connection.close()


def serve(channel: Any) -> None:
    """A gateway's end. It looks at its own machine's GPUs."""
    module, name, fields = json.loads(channel.receive())
    config = TypeAdapter(WorkerConfig).validate_python(fields)
    environment.use_one_thread()
    if seats := environment.gpu_seats(environment.free_gpu_memory()):
        environment.take_gpu(seats[config.index % len(seats)])
    work(getattr(import_module(module), name), config, lambda message: channel.send(to_json(message)))


class GatewayWorker:
    is_local = False

    def __init__(self, make_suite: SuiteMaker, config: WorkerConfig, spec: str) -> None:
        import execnet

        self._group, self._arrived = execnet.Group(), SimpleQueue[str | None]()
        try:
            self._channel = self._group.makegateway(spec).remote_exec(f"from {__name__} import serve; serve(channel)")
            self._channel.setcallback(self._arrived.put, endmarker=None)
            self._channel.send(json.dumps([make_suite.__module__, make_suite.__name__, asdict(config)]))
        except Exception as error:
            self._group.terminate(timeout=1)
            raise validation.error(f"the gateway {spec!r} cannot be started: {type(error).__name__}: {error}") from None

    def messages(self) -> Iterator[Message]:
        with suppress(Empty):
            for _ in range(_MESSAGES_A_TURN):
                if (text := self._arrived.get_nowait()) is None:
                    yield self._ending()
                    return
                yield from_json(text)

    def _ending(self) -> Ended:
        try:
            self._channel.waitclose(5)
        except Exception as error:
            return Ended(f"lost its gateway: {(str(error) or repr(error)).strip().splitlines()[-1]}")
        return Ended("closed its gateway")

    def show_stack(self) -> None:
        """A gateway cannot be sent a signal."""

    def close(self) -> None:
        self._group.terminate(timeout=1)


def gateway_specs(given: Sequence[str]) -> list[str]:
    """As for pytest-xdist, `3*SPEC` is three of SPEC."""
    if given and find_spec("execnet") is None:
        raise validation.error("--tx needs pytest-xdist: install kvcanary with the extra [parallel]")
    specs: list[str] = []
    for each in given:
        times, _, repeated = each.partition("*")
        count, spec = (int(times), repeated) if times.isdecimal() else (1, each)
        if len(specs) + count > environment.MAX_WORKERS:
            raise validation.error(f"--tx may start at most {environment.MAX_WORKERS} workers")
        specs += [spec] * count
    return specs

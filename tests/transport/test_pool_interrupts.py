"""Ctrl-C, and a signal handler that calls the transport, before each bytecode of each method in turn."""

import dis
import faulthandler
import gc
import itertools
import math
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transport.fake_driver import GRANULE
from transport.peers import TIMEOUT, census, eventually, new_pool, settled_census

from kvcanary import transport
from kvcanary.transport import (
    CudaVmmMemoryPool,
    PoolConsumer,
    PoolFullError,
    StaleHandleError,
    TransportError,
    _lifetime,
    _threads,
)
from kvcanary.transport._allocator import Allocator
from kvcanary.transport._region import Region
from kvcanary.transport._table import ChunkTable

STATELESS = {"_arguments.py", "_handle.py", "_layout.py"}
TRACED = {str(path) for path in Path(transport.__file__).parent.glob("*.py") if path.name not in STATELESS}
SENT, WHOLE = torch.arange(4), torch.zeros(mmap.PAGESIZE, dtype=torch.uint8)


@pytest.fixture(autouse=True)
def _a_deadlock_ends_the_run():
    faulthandler.dump_traceback_later(4 * TIMEOUT, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def run_with_handler(action, handler, step, files=TRACED):
    """Run `handler` before bytecode number `step` of those that `action` runs in `files`. False if there are fewer.

    The instruction that returns to the caller is left out: an interrupt there is one in the caller.
    """
    steps, depth = itertools.count(), 0
    reached = False

    def trace(frame, event, _):
        nonlocal reached, depth
        if frame.f_code.co_filename not in files:
            return None
        frame.f_trace, frame.f_trace_opcodes = trace, True
        depth += {"call": 1, "return": -1}.get(event, 0)
        is_last = depth == 1 and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")
        if event == "opcode" and not is_last and next(steps) == step:
            reached = True
            sys.settrace(None)
            handler()
        return trace

    previous = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 wants this before the trace starts
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        assert reached
    else:
        assert not (reached and handler is ctrl_c), "the interrupt was swallowed"
    finally:
        sys.settrace(previous)
    return reached


def ctrl_c():
    raise KeyboardInterrupt


def each_step(attempt):
    """Call `attempt(0)`, `attempt(1)` and so on, until it says that there is no such bytecode."""
    assert next(step for step in itertools.count() if not attempt(step)) > 10, "nothing was traced"


class Scene:
    """A pool of one page and its consumer."""

    def __init__(self):
        self.pool, self.consumer, self.published = new_pool("cpu", mmap.PAGESIZE), None, []
        self.arrange()

    def arrange(self):
        """In this order: a gap, a chunk to use, a gap, an acknowledged chunk, one that must survive, and free room."""
        first, self.handle, third, done, self.bystander = (self.pool.publish(SENT + value) for value in range(5))
        self.consumer = self.consumer or PoolConsumer(first, 0)
        self.consumer.acknowledge(done)
        self.pool.cancel(first)
        self.pool.cancel(third)

    def publish(self):
        self.published.append(self.pool.publish(SENT))

    def publish_too_much(self):
        with suppress(PoolFullError):
            self.pool.publish(WHOLE)

    def check_and_empty(self, reclaimed=False):
        if not reclaimed:
            assert torch.equal(self.consumer.read(self.bystander)[0], SENT + 4)
        with suppress(StaleHandleError):
            assert torch.equal(self.consumer.read(self.handle)[0], SENT + 1)
        self.pool.cancel(self.bystander)
        while self.published:
            handle = self.published.pop()
            assert reclaimed or torch.equal(self.consumer.read(handle)[0], SENT)
            self.pool.cancel(handle)
        self.pool.recycle()
        stats = self.pool.stats()
        assert (stats.chunks, stats.free_bytes, stats.largest_gap) == (0, self.pool.size, self.pool.size)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.consumer.close()
        self.pool.close()


CALLS = {
    "publish": Scene.publish,
    "publish into a full pool": Scene.publish_too_much,
    "cancel": lambda scene: scene.pool.cancel(scene.handle),
    "recycle": lambda scene: scene.pool.recycle(),
    "reclaim": lambda scene: scene.pool.reclaim(0),
    "drain": lambda scene: scene.pool.drain(1e-9),
    "stats": lambda scene: scene.pool.stats(),
    "read": lambda scene: scene.consumer.read(scene.handle),
    "acknowledge": lambda scene: scene.consumer.acknowledge(scene.handle),
}


def refusal_of(function, *arguments):
    try:
        function(*arguments)
    except TransportError as error:
        return str(error)
    return None


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_in_a_call_loses_nothing(name):
    with Scene() as scene, ThreadPoolExecutor(1) as other:

        def attempt(step):
            reached = run_with_handler(lambda: CALLS[name](scene), ctrl_c, step)
            other.submit(scene.check_and_empty, name == "reclaim").result()
            scene.arrange()
            return reached

        each_step(attempt)
        # Either would wait for ever for a call that still counted as in progress.
        other.submit(scene.consumer.close).result()
        other.submit(scene.pool.close).result()


def test_a_second_ctrl_c_loses_nothing_and_the_copy_ends_before_its_bytes_are_reused(monkeypatch):
    copying, free = set(), Allocator.free

    def first_ctrl_c(region, offset, *arguments):
        copying.add(offset)
        raise KeyboardInterrupt

    def checked_free(allocator, offset, nbytes):
        assert offset not in copying
        free(allocator, offset, nbytes)

    def publish():
        with suppress(KeyboardInterrupt):
            scene.publish()

    def attempt(step):
        with monkeypatch.context() as patch:
            patch.setattr(Region, "start_write", first_ctrl_c)
            reached = run_with_handler(publish, lambda: ctrl_c(), step)
        scene.check_and_empty()
        scene.arrange()
        return reached

    monkeypatch.setattr(Region, "wait", lambda region: copying.clear())
    monkeypatch.setattr(Region, "settle", lambda region: copying.clear())
    monkeypatch.setattr(Allocator, "free", checked_free)
    with Scene() as scene:
        each_step(attempt)


def test_two_ctrl_cs_after_the_chunk_went_live_lose_nothing(monkeypatch):
    open_row = ChunkTable.open_row
    with Scene() as scene:
        monkeypatch.setattr(ChunkTable, "open_row", lambda *arguments: (open_row(*arguments), ctrl_c()))
        monkeypatch.setattr(Region, "wait", lambda region: sys.exception() and ctrl_c())
        with pytest.raises(KeyboardInterrupt) as second:
            scene.publish()
        assert isinstance(second.value.__context__, KeyboardInterrupt)
        monkeypatch.undo()
        scene.check_and_empty()


@pytest.mark.parametrize("name", ["publish", "cancel", "stats", "read"])
def test_a_handler_may_make_any_call(name):
    refusals = set()
    with Scene() as scene:

        def handler():
            refusals.update(refusal_of(call, scene) for other, call in reversed(CALLS.items()) if other != "reclaim")

        def attempt(step):
            reached = run_with_handler(lambda: refusals.add(refusal_of(CALLS[name], scene)), handler, step)
            scene.check_and_empty()
            scene.arrange()
            return reached

        each_step(attempt)
    assert None in refusals
    assert all(text.startswith("kv-canary: ") for text in refusals - {None})
    assert any("this call interrupted another" in text for text in refusals - {None})


@pytest.mark.parametrize(("method", "name"), [("start_write", "publish"), ("start_read", "read")])
def test_a_handler_cannot_drain_for_ever_but_can_attach(monkeypatch, method, name):
    def handler(*arguments):
        with pytest.raises(TransportError, match="drain cannot wait"):
            scene.pool.drain(math.inf)
        with pytest.raises(TransportError, match="another consumer is attached"):
            PoolConsumer(scene.handle, 0)
        ran.append(True)

    with Scene() as scene:
        ran = []
        monkeypatch.setattr(Region, method, handler)
        CALLS[name](scene)
    assert ran


@pytest.mark.parametrize("name", ["publish", "read"])
def test_a_handler_may_close_and_the_release_follows_the_call(name):
    def attempt(step):
        scene, outcomes = Scene(), []
        owner = scene.pool if name == "publish" else scene.consumer
        reached = run_with_handler(lambda: outcomes.append(refusal_of(CALLS[name], scene)), owner.close, step, files)
        assert outcomes[0] in (None, "kv-canary: the pool is closed", "kv-canary: the consumer is closed")
        if reached:
            owner._lifetime._released.wait()
        scene.__exit__()
        return reached

    before, files = settled_census(), {_lifetime.__file__, _threads.__file__}
    each_step(attempt)
    assert census() == before


def test_a_handlers_close_unmaps_nothing_under_the_copy(driver, monkeypatch):
    def copy(*arguments):
        pool.close()
        mapped.append(not eventually(lambda: not driver.mapped, timeout=0.05))

    pool, mapped = CudaVmmMemoryPool(GRANULE, 1, 0, 1, True), []
    monkeypatch.setattr(Region, "start_write", copy)
    pool.publish(SENT)
    assert mapped == [True]
    assert eventually(driver.holds_nothing)
    assert driver.calls.index("cuCtxSynchronize") < driver.calls.index("cuMemUnmap")


@pytest.mark.parametrize("handler", ["ctrl-c", "close"])
@pytest.mark.parametrize("side", ["pool", "consumer"])
def test_an_interrupted_close_can_be_repeated(side, handler):
    def attempt(step):
        with Scene() as scene:
            close = getattr(scene, side).close
            return run_with_handler(close, ctrl_c if handler == "ctrl-c" else close, step)

    before = settled_census()
    each_step(attempt)
    assert census() == before


def test_ctrl_c_in_a_pools_constructor_leaks_nothing(driver):
    def attempt(step):
        made = []
        reached = run_with_handler(lambda: made.append(CudaVmmMemoryPool(GRANULE, 1, 0, 1, True)), ctrl_c, step)
        for pool in made:
            pool.close()
        assert eventually(lambda: driver.holds_nothing() and not census()["threads"] - before["threads"]), step
        return reached

    before = settled_census()
    each_step(attempt)
    assert eventually(lambda: census() == before)


def test_ctrl_c_in_a_consumers_constructor_leaves_the_rank_free(closing):
    def attempt(step):
        made = []
        reached = run_with_handler(lambda: made.append(PoolConsumer(handle, 0)), ctrl_c, step)
        for consumer in made:
            consumer.close()
        assert eventually(lambda: census() == before), step
        return reached

    pool = closing(new_pool("cpu"))
    handle = pool.publish(SENT)
    assert eventually(lambda: census()["threads"] >= 2)
    before = settled_census()
    each_step(attempt)
    assert torch.equal(closing(PoolConsumer(handle, 0)).read(handle)[0], SENT)


def test_what_has_been_used_stays_open_without_a_reference():
    pool = new_pool("cpu")
    handle, lifetime = pool.publish(SENT), pool._lifetime
    del pool
    gc.collect()
    with PoolConsumer(handle, 0) as consumer:
        assert torch.equal(consumer.read(handle)[0], SENT)
    lifetime.close()

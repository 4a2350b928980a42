"""What the bookkeeper takes from SGLang that differs between 0.5.23 and 1.0."""

from collections.abc import Callable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from sglang.srt.mem_cache.common import release_kv_cache


class RequestExits(Protocol):
    """The ways in which a request gives up its KV."""

    def finish(self, request: Any) -> None: ...

    def abort(self, request: Any) -> None: ...

    def retract_from(self, batch: Any) -> tuple[list[Any], list[Any]]:
        """Make room for a decode step. Gives the requests that will be prefilled again, and those that cannot be."""


class SglangGeneration(NamedTuple):
    request: Any
    abort_reason: Any
    adder: Any
    may_add_more: Any
    exits: Callable[[Any], RequestExits]  # from the prefix cache
    tree_options: dict[str, Any]
    batch_options: dict[str, Any]


def _ignore(*args: object, **kwargs: object) -> None:
    pass


class _ExitsThroughRetirer:
    def __init__(self, cache: Any) -> None:
        from sglang.srt.managers.scheduler_components.request_retirer import RequestRetirer

        self._retirer = RequestRetirer(
            tree_cache=cache,
            beam_coordinator=SimpleNamespace(retire_group=_ignore),
            hisparse_coordinator=None,
            uocr_runtime=None,
            sampling_params_pool=SimpleNamespace(release=_ignore),
            send_abort_output=_ignore,
            stream_output=_ignore,
        )

    def finish(self, request: Any) -> None:
        self._retirer.release(request, checkpoint=True)

    def abort(self, request: Any) -> None:
        self._retirer.abort(request)

    def retract_from(self, batch: Any) -> tuple[list[Any], list[Any]]:
        from sglang.srt.managers.schedule_batch import retract_decode

        retracted, _ratio, aborted = retract_decode(batch=batch, request_retirer=self._retirer)
        for request in aborted:
            self._retirer.abort_retracted(request, reason=request.to_finish)
        return retracted, aborted


class _DirectExits:
    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def finish(self, request: Any) -> None:
        release_kv_cache(request, self._cache, checkpoint=True)

    def abort(self, request: Any) -> None:
        if request.kv.holds_kv:
            release_kv_cache(request, self._cache, checkpoint=False)

    def retract_from(self, batch: Any) -> tuple[list[Any], list[Any]]:
        retracted, _ratio, aborted = batch.retract_decode()
        return retracted, aborted


def _from_1_0() -> SglangGeneration:
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.req_types import FINISH_ABORT
    from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult, PrefillAdder
    from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot

    tree_options = {"tree_slots": (TreeSlot(component="FULL", family=TREE_TOKEN),)}
    return SglangGeneration(
        Req, FINISH_ABORT, PrefillAdder, AddReqResult.CONTINUE, _ExitsThroughRetirer, tree_options, batch_options={}
    )


def _before_1_0() -> SglangGeneration:
    from sglang.srt.managers.schedule_batch import FINISH_ABORT, Req
    from sglang.srt.managers.schedule_policy import AddReqResult, PrefillAdder
    from sglang.srt.mem_cache.unified_cache.components import ComponentType

    tree_options, batch_options = {"tree_components": (ComponentType.FULL,)}, {"enable_overlap": False}
    return SglangGeneration(
        Req, FINISH_ABORT, PrefillAdder, AddReqResult.CONTINUE, _DirectExits, tree_options, batch_options
    )


GENERATION = _from_1_0() if find_spec("sglang.srt.managers.req") else _before_1_0()

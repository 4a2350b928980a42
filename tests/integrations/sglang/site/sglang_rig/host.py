"""The process that owns one `sglang.Engine`, and does what a test sends it. SGLang kills it if a scheduler fails."""

import asyncio
import time
from pkgutil import resolve_name

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers import io_struct


def _no_detokenizer(*args):
    time.sleep(3600)


def serve(pipe, options):
    if options.get("skip_tokenizer_init"):
        Engine.run_detokenizer_process_func = staticmethod(_no_detokenizer)
    engine = Engine(**options)
    try:
        pipe.send(None)
        while (order := pipe.recv()) is not None:
            name, *arguments = order
            task = resolve_name(name) if "." in name else globals()[name]
            pipe.send(task(engine, *arguments))
    finally:
        engine.shutdown()


def _settled(result):
    from kvcanary.integrations.sglang.shutdown import wait_for_children

    wait_for_children(30)
    return result


def together(engine, requests, settle=True):
    """One batch, so that all start in the same step. Unless it is streamed, one request's error ends them all."""
    chunks = engine.generate(**{name: [each[name] for each in requests] for name in requests[0]}, stream=True)
    last = {chunk["index"]: chunk for chunk in chunks}
    outputs = [last[place] for place in range(len(requests))]
    return _settled(outputs) if settle else outputs


def as_the_server_would(engine, fields):
    """One batch, with fields that `generate` does not take."""
    outputs = engine.tokenizer_manager.generate_request(io_struct.GenerateReqInput(**fields), None)
    return _settled(engine.loop.run_until_complete(anext(outputs)))


def staggered(engine, requests, at_once):
    async def everything():
        gate = asyncio.Semaphore(at_once)

        async def one(request):
            async with gate:
                return await engine.async_generate(**request)

        return await asyncio.gather(*map(one, requests))

    return _settled(engine.loop.run_until_complete(everything()))


def each_alone(engine, requests):
    """All at once, and streamed, so that one's error is its own output."""

    async def last_output(request):
        return [chunk async for chunk in await engine.async_generate(**request, stream=True)][-1]

    async def everything():
        return await asyncio.gather(*map(last_output, requests))

    return _settled(engine.loop.run_until_complete(everything()))


def while_busy(engine, running, late):
    """The second comes while the first is decoding. Gives the last output of each."""

    async def both():
        first = await engine.async_generate(**running, stream=True)
        for _ in range(2):
            await anext(first)
        second = [chunk async for chunk in await engine.async_generate(**late, stream=True)]
        return [chunk async for chunk in first][-1], second[-1]

    return _settled(engine.loop.run_until_complete(both()))


def hang_up(engine, request):
    """Abort it after its first token. Gives its last output."""

    async def abort_midway():
        chunks = await engine.async_generate(**request, stream=True)
        await anext(chunks)
        engine.tokenizer_manager.abort_request(request["rid"])
        return [chunk async for chunk in chunks][-1]

    return _settled(engine.loop.run_until_complete(abort_midway()))


def succeeds(engine, name, *arguments):
    result = getattr(engine, name)(*arguments)
    return result[0] if isinstance(result, tuple) else result.success


def new_weights(engine, path, flush):
    return engine.loop.run_until_complete(_update(engine, path, flush))


async def _update(engine, path, flush):
    update = io_struct.UpdateWeightFromDiskReqInput(model_path=path, flush_cache=flush)
    succeeded, *_ = await engine.tokenizer_manager.update_weights_from_disk(update, None)
    return succeeded


def new_weights_in_parts(engine, named_tensors):
    engine.begin_weight_update()
    succeeded, _ = engine.update_weights_from_tensor(named_tensors, flush_cache=False)
    engine.end_weight_update()
    return succeeded


def write_into_the_weights(engine):
    """As a trainer that shares their memory does. `bugs` answers this call."""
    engine.collective_rpc("write")
    return True


def new_weights_while_busy(engine, request, path, pause):
    """`pause` is SGLang's mode of pausing. The cache is not flushed. Gives the request's last output."""

    async def update_midway():
        manager, chunks = engine.tokenizer_manager, await engine.async_generate(**request, stream=True)
        await anext(chunks)
        await manager.pause_generation(io_struct.PauseGenerationReqInput(mode=pause))
        assert await _update(engine, path, flush=False)
        await manager.continue_generation(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))
        return [chunk async for chunk in chunks][-1]

    return _settled(engine.loop.run_until_complete(update_midway()))


def at_once_after(engine, request, name, *arguments):
    """Make a call that needs an idle engine, well within the lull that reruns wait for."""
    engine.generate(**request)
    return _settled(succeeds(engine, name, *arguments))


def recomputed_while_busy(engine, running, late):
    """How many requests had been recomputed by the time that the first one had ten tokens to go."""
    from kvcanary.serving import status_files

    async def both():
        first, counts = await engine.async_generate(**running, stream=True), []
        await anext(first)
        await engine.async_generate(**late)
        async for chunk in first:
            if chunk["meta_info"]["completion_tokens"] < running["sampling_params"]["max_new_tokens"] - 10:
                counts += [each.stats["requests_recomputed"] for each in status_files.statuses(status_files.folder())]
        return counts[-1]

    return _settled(engine.loop.run_until_complete(both()))


def own_accounts(engine):
    """What SGLang's scheduler has counted, and what its prefix cache holds."""
    return engine.get_server_info()["internal_states"][0]["rig_accounts"]


def pool_slots(engine):
    return engine.get_server_info()["max_total_num_tokens"]


def attach_storage(engine, *settings):
    result = engine.loop.run_until_complete(engine.tokenizer_manager.attach_hicache_storage("file", *settings))
    return result.success, result.message


def conversation(engine, turns, streaming):
    """Each turn adds to one session. Gives the last one's output."""
    session, last = engine.open_session(capacity_of_str_len=4096, streaming=streaming), None
    for turn in turns:
        output = engine.generate(**turn, session_params={"id": session, "rid": last})
        last = output["meta_info"]["id"]
    engine.close_session(session)
    return _settled(output)


def open_streaming_session(engine):
    return {"session_params": {"id": engine.open_session(capacity_of_str_len=4096, streaming=True)}}


def pause_after(engine, requests):
    together(engine, requests, settle=False)
    pause = io_struct.PauseGenerationReqInput(mode="retract")
    engine.loop.run_until_complete(engine.tokenizer_manager.pause_generation(pause))

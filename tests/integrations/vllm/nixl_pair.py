"""Two engines that hand KV over through real NIXL, on loopback. The one that prefills has a process of its own."""

import json
import multiprocessing
import os
import socket
from contextlib import contextmanager
from unittest import mock

import torch
from integrations.vllm.rig import ON_GPU, running

from kvcanary.serving import status_files

FORKING = {} if ON_GPU else {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # so that workers import nothing again
_PATIENCE = 120 if ON_GPU else 600


@contextmanager
def over_nixl(model, role, mode="log", **options):
    from vllm.platforms import current_platform

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port)}
    variables |= {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp,self,cuda" if ON_GPU else "tcp,self"}
    transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cuda" if ON_GPU else "cpu"}
    transfer["kv_connector_extra_config"] = {"num_threads": 0, "kv_lease_duration": 600}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(type(current_platform), "discover_numa_topology", list, create=True),  # or it gives up cores
        running(model, mode, "recompute=0", kv_transfer_config=transfer, **options) as engine,
    ):
        yield engine


def overwrite(worker, layer, block_ids):
    """The request's last block in that layer alone."""
    runner = worker.model_runner
    groups = [group.layer_names for group in runner.kv_cache_config.kv_cache_groups]
    (group,) = [number for number, names in enumerate(groups) if any(f"layers.{layer}." in name for name in names)]
    with torch.inference_mode():
        runner.kv_caches[layer][block_ids[group][-1]].view(torch.uint8).bitwise_xor_(1)
    if ON_GPU:  # no stream orders the other engine's read after this
        torch.cuda.synchronize()


def prefill(model, options, pipe):
    with over_nixl(model, "kv_producer", **options) as engine:
        for prompt, salt, reused_layer in iter(pipe.recv, None):
            engine.add("sender", prompt, 1, salt=salt, transfer={"do_remote_decode": True, "do_remote_prefill": False})
            parameters = engine.drain()["sender"].kv_transfer_params
            if reused_layer is not None:  # as if its lease had ended, and another request had got a block of it
                engine.llm.collective_rpc(overwrite, args=(reused_layer, parameters["remote_block_ids"]))
            pipe.send(json.dumps(parameters))  # as a router passes them on


@contextmanager
def prefilling(model, **options):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    # It keeps its status apart, and may send its workers a function.
    with mock.patch.dict(os.environ, {status_files.VARIABLE: "", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} | FORKING):
        (child := context.Process(target=prefill, args=(model, options, theirs))).start()
    theirs.close()

    def hand_over(prompt, salt=None, reused_layer=None):
        ours.send((prompt, salt, reused_layer))
        assert ours.poll(_PATIENCE), "the engine that prefills hangs"
        return json.loads(ours.recv())

    try:
        yield hand_over
        ours.send(None)
        child.join(60)
    finally:
        child.kill()

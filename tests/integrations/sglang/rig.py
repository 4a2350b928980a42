"""Starts a real engine in processes of its own, on a GPU if there is one, and reads what its canary says."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from integrations.sglang.models import saved_drafter, saved_model

from kvcanary.serving import status_files

SITE = Path(__file__).with_name("site")
ON_GPU = torch.cuda.is_available()
_PATIENCE = 240

very_slow = pytest.mark.skipif(
    not (ON_GPU or os.environ.get("KVCANARY_SLOW_TESTS")),
    reason="takes minutes on a CPU; KVCANARY_SLOW_TESTS=1 runs it",
)
needs_two = pytest.mark.skipif(
    (torch.cuda.device_count() or len(os.sched_getaffinity(0))) < 2, reason="two ranks need two GPUs, or two cores"
)


def two_cores():
    return {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, sorted(os.sched_getaffinity(0))[:2]))}


def environment():
    """Loopback only: without SGLANG_HOST_IP, SGLang looks for its own address by way of a public one."""
    variables = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables |= {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1", "RIG_BUGS": "1"}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
    variables |= {"SGLANG_EXTERNAL_MODEL_PACKAGE": "sglang_rig.models", "TORCHDYNAMO_DISABLE": "1"}
    if not ON_GPU:
        return variables | {"SGLANG_USE_CPU_ENGINE": "1", "TRITON_INTERPRET": "1"}
    variables |= {"SGLANG_FORCE_FUSED_OP_BACKEND": "torch", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"}
    return variables | {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}  # the Rust one needs a later torch


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def small_engine():
    options = {"max_total_tokens": 512, "context_length": 256, "max_running_requests": 6, "chunked_prefill_size": 64}
    options |= {"sampling_backend": "pytorch", "grammar_backend": "none", "skip_tokenizer_init": True}
    options |= {"host": "127.0.0.1", "mem_fraction_static": 0.95, "random_seed": 0}
    options["sleep_on_idle"] = True
    if ON_GPU:
        graphs = {"cuda_graph_bs_decode": [2, 6], "cuda_graph_bs_prefill": [64]}
        return options | graphs | {"attention_backend": "triton", "dtype": "bfloat16"}
    options["triton_attention_num_kv_splits"] = 1  # the interpreter runs each split in turn
    return options | {"device": "cpu", "attention_backend": "torch_native", "dtype": "float32"}


def server_flags(options):
    for name, value in options.items():
        yield "--" + name.replace("_", "-")
        yield from () if value is True else map(str, value) if isinstance(value, list) else [str(value)]


def hicache():
    options = {"enable_hierarchical_cache": True, "hicache_ratio": 8, "max_total_tokens": 256}
    return options | ({} if ON_GPU else {"hicache_io_backend": "direct", "hicache_mem_layout": "layer_first"})


def storage(folder):
    """The arguments of `running` for an engine whose HiCache writes each page to a file there."""
    options = hicache() | {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": "wait_complete"}
    options |= {"hicache_storage_backend_extra_config": json.dumps({"prefetch_threshold": 16}), "page_size": 16}
    return options | {"variables": {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder)}}


def one_draft(algorithm):
    """The arguments of `running` for an engine whose draft model, "EAGLE" or "STANDALONE", drafts one token a step."""
    options = {"speculative_algorithm": algorithm, "speculative_draft_model_path": saved_model("llama", seed=1)}
    options |= {"speculative_num_steps": 1, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 2}
    options["variables"] = {} if ON_GPU else {"RIG_PLAIN_DRAFTS": "1"}
    if algorithm == "EAGLE":
        options["speculative_draft_model_path"] = saved_drafter("LlamaForCausalLMEagle")
        options["speculative_draft_load_format"], options["variables"]["RIG_MODEL"] = "dummy", "llama_eagle"
    return options


def rendezvous(folder):
    """Ranks meet in a file, since torch's TCP store listens on every address."""
    return {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/ranks"}


def read_events(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


class EngineDiedError(Exception):
    pass


class Engine:
    def __init__(self, folder, pipe, host):
        self.folder, self._pipe, self._taken, self._random = Path(folder), pipe, 0, random.Random(0)
        self._host = host

    def ask(self, *order):
        self.tell(*order)
        return self.answer()

    def tell(self, *order):
        self._pipe.send(order)

    def answer(self):
        try:
            assert self._pipe.poll(_PATIENCE), "the engine hangs"
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise EngineDiedError(self.log()[-6000:]) from None

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def text(self, length):
        return [self._random.randrange(8, 200) for _ in range(length)]

    def request(self, name, prompt, new_tokens, salt=None, **sampling):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True} | sampling
        return {"rid": name, "input_ids": prompt, "sampling_params": sampling} | ({"cache_salt": salt} if salt else {})

    def generate(self, prompts, new_tokens, settle=True, **arguments):
        """Each request's output, by its name. They start together."""
        requests = [self.request(name, prompt, new_tokens, **arguments) for name, prompt in prompts.items()]
        return dict(zip(prompts, self.ask("together", requests, settle), strict=True))

    def strike(self, bug, length=24, new_tokens=6, neighbours=1):
        """Plant it in the last of some requests. Gives the reasons laid at that one, and any other that is blamed."""
        others = [f"neighbour{number}" for number in range(neighbours)]
        self.generate({name: self.text(length) for name in (*others, f"victim:{bug}")}, new_tokens)
        found = self.findings()
        return {why for why, who in found if who == f"victim:{bug}"}, {who for _, who in found} & set(others)

    def serve_a_mix(self, count, stems=(20, 45, 70), most_new=20, **sampling):
        """Shared prefixes, two tenants, staggered arrivals and early stops. Gives SGLang's own totals."""
        count *= 8 if ON_GPU else 1  # races need many steps
        before, recomputed = self.stats(), self.recomputed()
        rng, stems = self._random, [self.text(length) for length in stems]
        sampling = {"ignore_eos": False, "stop_token_ids": list(range(8, 16))} | sampling
        prompts = [rng.choice(stems) + self.text(rng.randrange(1, 12)) for _ in range(count)]
        requests = [
            self.request(
                f"r{number}", prompt, rng.randrange(most_new // 2, most_new), "tenant" * (number % 4 == 3), **sampling
            )
            for number, prompt in enumerate(prompts)
        ]
        outputs = [each["meta_info"] for each in self.ask("staggered", requests, 8 if ON_GPU else 4)]
        assert self.findings() == []
        stats = self.stats()
        assert stats["digests_checked"] > 0
        assert (stats["identity_unchecked"], stats["entries_skipped"]) == (before.get("identity_unchecked", 0), 0)
        if "recomputed" in self.coverage():
            assert self.recomputed() - recomputed == count, self.statuses()[0].not_recomputed
        names = ("cached_tokens", "num_retractions", "completion_tokens", "spec_verify_ct")
        totals = {name: sum(each.get(name) or 0 for each in outputs) for name in names}
        return totals | {"from_host": sum((each.get("cached_tokens_details") or {}).get("host", 0) for each in outputs)}

    def events(self, kind):
        return [event for event in read_events(self.folder / "events.jsonl") if event["event"] == kind]

    def coverage(self, kind="covered"):
        return " ".join(self.events("attached")[0][kind])

    def findings(self):
        """Those since the last call, as (reason, request)."""
        assert self.events("attached")
        new = self.events("violation")[self._taken :]
        self._taken += len(new)
        return [(each["reason"], each["request_id"]) for each in new]

    def statuses(self):
        return status_files.statuses(self.folder)

    def stats(self):
        assert {(each.attached, each.failure) for each in self.statuses()} == {(True, None)}
        return self.statuses()[-1].stats

    def recomputed(self):
        return sum(each.stats.get("requests_recomputed", 0) for each in self.statuses())

    def arrivals(self):
        """How many were good, bad and unverified, on the last rank."""
        return tuple(self.stats()[f"arrivals_{outcome}"] for outcome in ("good", "bad", "unverified"))

    def shut_down(self):
        with suppress(OSError):
            self._pipe.send(None)
        self._host.join(60)

    def forget(self):
        assert self.ask("succeeds", "flush_cache")
        self.findings()


@contextmanager
def running(model, mode="log", canary="", variables=None, **options):
    """Raises EngineDiedError if it does not start. `model` is a kind in `models`."""
    with starting(model, mode, canary, variables, **options) as engine:
        engine.answer()
        yield engine
        engine.shut_down()


@contextmanager
def on_two_hosts(folder, mode, other_mode=None):
    """One rank on each, with status folders of their own. Gives the first, which takes the requests."""
    options = {"tp_size": 2, "nnodes": 2, "dist_init_addr": f"127.0.0.1:{free_port()}"}
    variables = rendezvous(folder) | two_cores()
    second = {"node_rank": 1, "port": free_port(), "base_gpu_id": int(ON_GPU)}
    with (
        starting("llama", other_mode or mode, variables=variables, **options, **second),
        running("llama", mode, variables=variables, **options) as engine,
    ):
        deadline, reporting = time.monotonic() + 30, 1 if other_mode == "off" else 2
        while sum(status.attached for status in engine.statuses()) < reporting and time.monotonic() < deadline:
            time.sleep(0.05)  # the other host's announcement is on its way
        yield engine


class Pair:
    """A prefill and a decode engine, and the router in front of them."""

    def __init__(self, prefill, decode, port):
        self.prefill, self.decode, self._port, self._rooms = prefill, decode, port, itertools.count(1)

    def new_room(self):
        """The fields by which the two engines know one request."""
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": self._port, "bootstrap_room": next(self._rooms)}

    def serve(self, requests, prefilled=None):
        """The decode engine's outputs. `prefilled` is what the router gives the other, if not the same."""
        rooms = [self.new_room() for _ in requests]
        self.prefill.tell("each_alone", [each | room for each, room in zip(prefilled or requests, rooms, strict=True)])
        outputs = self.decode.ask("each_alone", [each | room for each, room in zip(requests, rooms, strict=True)])
        self.prefill.answer()
        return outputs


@contextmanager
def disaggregated(model, mode="log", canary="", variables=None, prefill=None, decode=None, **options):
    """Over NIXL, by TCP on loopback. `prefill` and `decode` are arguments of `running` for one side alone."""
    pytest.importorskip("nixl", reason="NIXL is not installed; scripts/test-engines installs it")
    transports = "tcp,self,cuda_copy" if ON_GPU else "tcp,self"
    variables = {"RIG_NIXL": "1", "UCX_NET_DEVICES": "lo", "UCX_TLS": transports} | (variables or {})
    options |= {"mode": mode, "canary": canary, "disaggregation_transfer_backend": "nixl"}
    options |= {"disaggregation_bootstrap_port": (port := free_port()), "num_reserved_decode_tokens": 2}

    def side(role, own):
        own = options | {"disaggregation_mode": role, "port": free_port()} | (own or {})
        return running(model, **own | {"variables": variables | own.get("variables", {})})

    with side("prefill", prefill) as first, side("decode", decode) as second:
        yield Pair(first, second, port)


@contextmanager
def starting(model, mode, canary="", variables=None, **options):
    context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
    context.set_forkserver_preload(["sglang_rig.preload"])
    from sglang_rig.entry import serve

    with tempfile.TemporaryDirectory() as folder:
        # Each period of statistics lets 100 more violations into the events.
        switch = {"KVCANARY": mode, "KVCANARY_OPTIONS": f"stats_seconds=0.1,{canary}", status_files.VARIABLE: folder}
        # A planted bug may leak slots, which SGLang would die of when it is next idle.
        switch |= {"KVCANARY_EVENTS": f"{folder}/events.jsonl", "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "0"}
        switch |= rendezvous(folder) | {"RIG_MODEL": model.partition("-")[0]} | (variables or {})
        ours, theirs = context.Pipe()
        options = {"model_path": options.get("model_path") or saved_model(model)} | small_engine() | options
        host = context.Process(target=serve, args=(theirs, switch, f"{folder}/log", options))
        host.start()
        theirs.close()
        engine = Engine(folder, ours, host)
        try:
            yield engine
        finally:
            with suppress(ProcessLookupError):
                os.killpg(host.pid, signal.SIGKILL)
            host.join()
            print(engine.log()[-20000:])

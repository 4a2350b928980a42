"""KV that comes back from a store is held to its receipts. Nothing is recomputed."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from integrations.vllm.loading import load
from integrations.vllm.rig import BLOCK, on_request, running
from integrations.vllm.stores import OFFLOAD, SHELF, flip_a_bit, stored
from tiny_models import tiny_model

from kvcanary import Canary

pytestmark = pytest.mark.slow


def test_the_example_connectors_files(tmp_path):
    from safetensors.torch import load_file, save_file

    def written(**arguments):
        before, prompt = set(tmp_path.iterdir()), engine.text(2 * BLOCK + 4)
        engine.generate({"writer": prompt}, 1, **arguments)
        (folder,) = set(tmp_path.iterdir()) - before
        return prompt, folder

    def rewrite(file, change):
        change(kv := load_file(file)["kv_cache"].clone())
        save_file({"kv_cache": kv}, file)

    transfer = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    transfer["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path)}
    with running(tiny_model("llama"), canary="recompute=0", kv_transfer_config=transfer) as engine:
        assert "against its writer's receipts" in engine.events("attached")[0]["covered"][-1]
        (prompt, first), (_, second) = written(), written()
        assert load(engine, prompt) == "good"
        assert [engine.statuses()[-1].situations[name] for name in ("load", "prefix_hit")] == [1, 0]
        assert engine.events("attached")[0]["not_covered"] == [
            "that the KV is what its tokens give, since recompute is 0"
        ]
        first.rename(tmp_path / "spare"), second.rename(first), (tmp_path / "spare").rename(second)
        assert load(engine, prompt) == "FOREIGN_ARRIVAL"

        prompt, folder = written()
        rewrite(next(folder.iterdir()), flip_a_bit)
        assert load(engine, prompt) == "ARRIVAL_CHANGED"
        for file in folder.iterdir():
            rewrite(file, torch.Tensor.zero_)
        assert load(engine, prompt) == "ARRIVAL_CHANGED"

        prompt, _ = written(salt="a")  # this connector's key has no salt
        assert load(engine, prompt, salt="a") == "good"
        assert load(engine, prompt, salt="b") == "FOREIGN_ARRIVAL"

        prompt, _ = written()
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": tiny_model("llama", seed=1)})
        assert load(engine, prompt) == "STALE_WEIGHTS"


@pytest.mark.parametrize("is_async", [True, False], ids=["asynchronous", "by layer"])
class TestInAbortMode:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls):
        with running(tiny_model("llama"), "abort", "recompute=0", kv_transfer_config=SHELF) as engine:
            yield engine

    @pytest.fixture(autouse=True)
    def _loads(self, shelf, is_async):
        shelf.is_async = is_async

    def test_a_good_arrival_is_cached_and_so_is_one_that_follows_a_local_hit(self, engine, shelf):
        prompt, _ = stored(engine, shelf)
        # With one token left, a GPU would replay a decode graph, in which no layer asks for its load.
        assert load(engine, prompt[: BLOCK + 2]) == "good"
        assert load(engine, prompt, keep_cache=True) == "good"
        assert load(engine, prompt, keep_cache=True) is None
        assert engine.last.num_cached_tokens == 3 * BLOCK
        # From then on it is checked as any KV is.
        block = next(each for each in engine.core.scheduler.kv_cache_manager.block_pool.blocks if each.block_hash)
        flip_a_bit(engine.runner.kv_caches[0][block.block_id])
        engine.generate({"later": prompt}, 1)
        assert {reason for reason, _ in engine.findings()} == {"KV_CHANGED"}

    def test_a_bad_arrival_gives_no_token_is_never_cached_and_is_not_loaded_again(self, engine, shelf):
        prompt, blocks = stored(engine, shelf)
        with torch.inference_mode():
            for layer in blocks[1].values():  # a store that failed, and whose key stayed listed
                layer.zero_()
        pool = engine.core.scheduler.kv_cache_manager.block_pool
        with mock.patch.object(pool, "cache_full_blocks", wraps=pool.cache_full_blocks) as caching:
            assert load(engine, prompt) == "ARRIVAL_CHANGED"
        (answer,) = engine.last.outputs
        assert (answer.finish_reason, list(answer.token_ids), caching.call_count) == ("error", [], 0)
        assert engine.events("violation")[-1]["position"] == BLOCK
        assert load(engine, prompt, keep_cache=True) is None
        assert (engine.last.outputs[0].finish_reason, engine.last.num_cached_tokens) == ("length", 0)

    def test_no_load_begins_while_a_check_may_still_read_its_blocks(self, engine, shelf):
        from shelf_connector import ShelfConnector

        prompt, _ = stored(engine, shelf)
        calls, start = mock.Mock(), ShelfConnector.start_load_kv

        def start_loads(connector, *args, **kwargs):
            if connector._get_connector_metadata().loads:
                calls.load()
            start(connector, *args, **kwargs)

        def noting(name):
            method = getattr(Canary, name)

            def noted(*args, **kwargs):
                getattr(calls, name)()
                return method(*args, **kwargs)

            return mock.patch.object(Canary, name, noted)

        with noting("allocate"), noting("wait"), mock.patch.object(ShelfConnector, "start_load_kv", start_loads):
            assert load(engine, prompt) == "good"
        assert "allocate wait load" in " ".join(name for name, *_ in calls.mock_calls)

    def test_a_load_that_says_it_failed_is_no_violation(self, engine, shelf, is_async):
        prompt, blocks = stored(engine, shelf)
        shelf.fails_from = 1
        assert load(engine, prompt) == ("good" if is_async else None)  # vLLM keeps the first block, or starts again
        assert engine.last.outputs[0].finish_reason == "length"
        if is_async:
            flip_a_bit(next(iter(blocks[0].values())))
            assert load(engine, prompt) == "ARRIVAL_CHANGED"

    def test_a_store_that_compresses_is_no_violation(self, engine, shelf):
        prompt, blocks = stored(engine, shelf)
        with torch.inference_mode():
            for layer in (layer for block in blocks for layer in block.values()):
                layer.copy_(layer.to(torch.float8_e4m3fn))
        assert load(engine, prompt) == "unverified"
        assert engine.last.outputs[0].finish_reason == "length"
        assert load(engine, prompt, keep_cache=True) is None


def test_what_follows_a_bad_arrival_gets_no_receipt_though_another_thread_judges_it(shelf):
    """With several ranks, vLLM sends answers from a thread of its own, while the worker launches the next step."""
    from kvcanary.integrations.vllm.worker_transfers import WorkerTransfers
    from kvcanary.serving.receipts import HeldKV
    from kvcanary.serving.receipts.ledgers import LocalLedger

    find_places, answers = WorkerTransfers._held, []

    def answer_meanwhile(transfers, kind, requests, states):
        if kind is HeldKV and requests:
            answers.append(thread.submit(transfers.answer().get_output))
            wait(answers, timeout=1)
        return find_places(transfers, kind, requests, states)

    with running(tiny_model("llama"), canary="recompute=0", kv_transfer_config=SHELF) as engine:
        prompt, blocks = stored(engine, shelf)
        flip_a_bit(next(iter(blocks[1].values())))
        with (
            ThreadPoolExecutor(1) as thread,
            mock.patch.object(WorkerTransfers, "_held", answer_meanwhile),
            mock.patch.object(LocalLedger, "add") as filing,
        ):
            assert load(engine, prompt) == "ARRIVAL_CHANGED"
            wait(answers)
        assert (len(answers), filing.call_count) == (1, 0)


def test_recurrent_state_through_a_store_and_an_unverified_load_is_recomputed_first(shelf):
    from kvcanary.serving.recompute import Planner

    options = {"enable_prefix_caching": True, "max_num_batched_tokens": 2 * BLOCK, "kv_transfer_config": SHELF}
    with running(tiny_model("lfm2"), canary="recompute=0", **options) as engine:
        assert "recurrent state, 1 tensors" in " ".join(engine.events("attached")[0]["covered"])
        shelf.saves_every_state = True
        prompt, _ = stored(engine, shelf, blocks=4)
        assert load(engine, prompt[: 2 * BLOCK + 1]) == load(engine, prompt) == "good"
        assert load(engine, prompt[: 3 * BLOCK + 1]) == "ARRIVAL_CHANGED"  # no step ended there

        (state,) = (kept for key, kept in shelf.blocks.items() if len(key[2]) == 2 * BLOCK and "conv" in min(kept))
        flip_a_bit(*state.values())
        assert load(engine, prompt[: 2 * BLOCK + 1]) == "ARRIVAL_CHANGED"

        # As another engine left it, with no receipts, under this tenant's name.
        for (group, _, tokens), kept in list(shelf.blocks.items()):
            shelf.blocks[group, "tenant", tokens] = kept
        with torch.inference_mode():
            for kept in shelf.blocks.values():
                for name, layer in kept.items():
                    (layer.view(engine.runner.dtype) if "conv" in name else layer).mul_(1 + 2**-7)
        with mock.patch.object(Planner, "offer", autospec=True, return_value=None) as offer:
            assert load(engine, prompt, salt="tenant") == "unverified"
            assert load(engine, engine.text(5)) is None
        assert [call.args[1].has_unverified_load for call in offer.call_args_list] == [True, False]


@contextmanager
def a_load_that_ends_late(engine, piece=-1):
    """The connector is told that a load has ended while one of its copies has yet to land."""
    worker = engine.runner.kv_connector.kv_connector.connector_worker.worker
    submit, elsewhere = worker.submit_load, torch.empty(1 << 20, dtype=torch.uint8, device=engine.runner.device)

    def submit_late(job_id, source, pointers, *args, **kwargs):
        targets = pointers.ptrs.copy()
        targets[piece] = elsewhere.data_ptr()
        return submit(job_id, source, dataclasses.replace(pointers, ptrs=targets), *args, **kwargs)

    engine.forget()
    engine.generate({"scribbling": engine.text(5 * BLOCK)}, 1)  # over the blocks that the load will get
    with mock.patch.object(worker, "submit_load", submit_late):
        yield


@pytest.mark.parametrize(
    "model",
    [
        "llama with a draft model",
        *(pytest.param(each, marks=on_request) for each in ("lfm2", "lfm2 with a draft model", "gemma3_text")),
    ],
)
def test_offload(model):
    options = {"enable_prefix_caching": True, "max_num_batched_tokens": 2 * BLOCK, "kv_transfer_config": OFFLOAD}
    if has_drafts := "draft" in model:
        drafter = {"method": "draft_model", "model": tiny_model("llama", seed=1), "num_speculative_tokens": 2}
        options["speculative_config"] = drafter
    with running(tiny_model(model.split()[0]), canary="recompute=0", **options) as engine:
        assert ("a draft model's too" in engine.events("attached")[0]["covered"][-1]) == has_drafts
        prompt = engine.text(3 * BLOCK - 3)
        answer = engine.generate({"writer": prompt}, 6)["writer"]
        assert load(engine, prompt) == "good"
        assert load(engine, prompt + answer) == "good"
        # A window is offloaded only at the prompt's end, and so is a state under speculation.
        if model not in ("gemma3_text", "lfm2 with a draft model"):
            assert engine.last.num_cached_tokens == 3 * BLOCK  # with a block that was decoded
        for piece in (0, -1):
            with a_load_that_ends_late(engine, piece):
                assert load(engine, prompt) in ("ARRIVAL_CHANGED", "FOREIGN_ARRIVAL")


@on_request
def test_pages_of_an_unknown_layout_are_held_to_receipts_whole(shelf):
    with (
        mock.patch("kvcanary.integrations.vllm.release._ROW_BACKENDS", set()),
        running(tiny_model("llama"), canary="recompute=0", kv_transfer_config=SHELF) as engine,
    ):
        assert "laid out by" in " ".join(engine.events("attached")[0]["not_covered"])
        prompt, blocks = stored(engine, shelf)
        assert load(engine, prompt) == "good"
        flip_a_bit(next(iter(blocks[1].values())))
        assert load(engine, prompt) == "ARRIVAL_CHANGED"

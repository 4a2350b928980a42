"""An arrival is good only if a sound request computed it under the weights that are due. Nothing is recomputed."""

from contextlib import contextmanager
from unittest import mock

import pytest
from integrations.vllm.loading import arrivals, finish_transfers, load
from integrations.vllm.rig import BLOCK, ON_GPU, running, saved_adapter_files
from integrations.vllm.stores import SHELF, flip_a_bit, stored
from receipt_server import receipt_server
from tiny_models import tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="class")
def engine():
    options = {"enable_lora": True, "max_lora_rank": 8, "max_num_batched_tokens": 2 * BLOCK}
    with running(tiny_model("llama"), canary="recompute=0", kv_transfer_config=SHELF, **options) as engine:
        yield engine


def update(engine, seed):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": tiny_model("llama", seed=seed)})


def preempt_all(engine):
    """As a trainer does after an update."""
    from vllm.v1.core.sched.interface import PauseState

    engine.core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    while engine.core.batch_queue:
        engine.llm.llm_engine.step()
    assert engine.llm.reset_prefix_cache(reset_running_requests=True)
    engine.core.scheduler.set_pause_state(PauseState.UNPAUSED)


def begin(engine, name, prompt):
    engine.add(name, prompt, 8)
    while not engine.llm.llm_engine.step():
        pass


@contextmanager
def late_findings():
    """As on a GPU, the poll that follows a step's launch finds nothing yet."""
    from kvcanary import Canary
    from kvcanary.integrations.vllm.checker import PoolChecker

    after_step = PoolChecker.after_step

    def without_its_poll(*args):
        with mock.patch.object(Canary, "poll"):
            after_step(*args)

    with mock.patch.object(PoolChecker, "after_step", without_its_poll):
        yield


def damage_a_cached_block(engine):
    """The first of the only prompt that is cached."""
    pool = engine.core.scheduler.kv_cache_manager.block_pool
    (block,) = (each for each in pool.blocks if each.block_hash and each.block_hash_num_tokens == BLOCK)
    flip_a_bit(engine.runner.kv_caches[0][block.block_id])


class TestDamage:
    def test_a_request_whose_last_step_is_reported_late_gets_no_receipts(self, engine, shelf):
        engine.forget()
        stem, _ = stored(engine, shelf, blocks=1)
        finish_transfers(engine)
        damage_a_cached_block(engine)
        with late_findings():
            engine.generate({"victim": (prompt := stem + engine.text(BLOCK))}, 1)
        assert ("KV_CHANGED", "victim") in engine.findings()
        assert load(engine, prompt) == "unverified"

    def test_a_hit_on_an_arrival_that_is_still_being_read_waits_for_its_verdict(self, engine, shelf):
        from kvcanary.serving.receipts.fingerprints import Runs

        prompt, (_, second) = stored(engine, shelf, blocks=2)
        flip_a_bit(layer := next(iter(second.values())))
        engine.forget()
        with mock.patch.object(Runs, "is_ready", False):
            begin(engine, "loader", prompt)
            engine.add("hits", longer := prompt + engine.text(BLOCK), 1)
            engine.drain()
        assert engine.findings() == [("ARRIVAL_CHANGED", "loader")]
        flip_a_bit(layer)
        assert load(engine, longer) == "unverified"

    def test_what_is_computed_on_a_hit_of_a_bad_arrival_gets_no_receipts(self, engine, shelf):
        prompt, (_, second) = stored(engine, shelf, blocks=2)
        flip_a_bit(layer := next(iter(second.values())))
        assert load(engine, prompt) == "ARRIVAL_CHANGED"
        longer = prompt + engine.text(BLOCK)
        assert load(engine, longer, keep_cache=True) is None
        flip_a_bit(layer)
        assert (load(engine, longer), load(engine, prompt)) == ("unverified", "good")

        # It is forgotten once its block has been given out again.
        pool = engine.core.scheduler.kv_cache_manager.block_pool
        spoiled = engine.core.model_executor.driver_worker.worker.kvcanary._transfers._spoiled
        assert spoiled._blocks
        pool.free_blocks(pool.get_new_blocks(pool.get_num_free_blocks()))
        engine.generate({"later": engine.text(3)}, 1)
        assert not spoiled._blocks

    def test_what_a_reported_request_computes_gets_no_receipts(self, engine, shelf):
        finish_transfers(engine)
        engine.add("victim", prompt := engine.text(6 * BLOCK + 3), 1)
        engine.llm.llm_engine.step()
        (victim,) = engine.core.scheduler.running
        (blocks,) = engine.core.scheduler.kv_cache_manager.get_block_ids(victim.request_id)
        flip_a_bit(engine.runner.kv_caches[0][blocks[0]])
        engine.drain()
        assert ("KV_CHANGED", "victim") in engine.findings()
        assert load(engine, prompt) == "unverified"

    def test_a_chunk_that_was_scheduled_behind_a_failed_load_gets_no_receipts(self, engine, shelf):
        shelf.is_async = False
        stem, _ = stored(engine, shelf, blocks=2)
        prompt, shelf.fails_from = stem + engine.text(4 * BLOCK), 0
        assert load(engine, prompt) is None
        shelf.fails_from = None
        # The store has kept that chunk. The receipts are of what vLLM computed afterwards, and how far
        # off it is depends on what the blocks held before.
        assert load(engine, prompt) in ("ARRIVAL_CHANGED", "unverified")

    def test_the_unverified_edge_of_a_load_gets_no_receipt(self, engine, shelf):
        from shelf_connector import ShelfConnector

        def all_but_the_last_token(connector, request, computed):
            keys = [connector._key(request, 0, end) for end in (BLOCK, 2 * BLOCK)]
            connector._requests[request.request_id] = request, keys
            return request.num_tokens - 1, False

        # On a GPU, a forward of one token is a graph. On a CPU that token rounds differently when it is computed alone,
        # which would hide the flipped bit, but a load by layer puts the stored token back over it.
        shelf.is_async, shelf.loads_by_layer = False, not ON_GPU
        prompt, (_, second) = stored(engine, shelf, blocks=2)
        flip_a_bit(second[max(second)])
        with mock.patch.object(ShelfConnector, "get_num_new_matched_tokens", all_but_the_last_token):
            engine.forget()
            before = arrivals(engine)
            engine.generate({"edge": prompt[: 2 * BLOCK]}, 1)
        assert arrivals(engine) - before == {"unverified": 1}
        # The store saves that block again, with the one token that was computed.
        pool = engine.core.scheduler.kv_cache_manager.block_pool
        *_, block = sorted(
            (each for each in pool.blocks if each.block_hash), key=lambda each: each.block_hash_num_tokens
        )
        second.update(
            zip(sorted(second), (cache[block.block_id].clone() for cache in engine.runner.kv_caches), strict=True)
        )
        assert load(engine, prompt) == "ARRIVAL_CHANGED"


class TestWeights:
    def test_the_first_load_after_an_update_is_not_taken_for_an_old_hit(self, engine, shelf):
        update(engine, seed=1)
        prompt, _ = stored(engine, shelf, blocks=1)
        update(engine, seed=0)
        assert load(engine, engine.text(3)) is None
        update(engine, seed=1)
        assert load(engine, prompt) == "good"

    @pytest.mark.parametrize("is_async", [True, False])
    def test_old_kv_that_a_resumed_request_loads_is_old_to_others(self, engine, shelf, is_async):
        shelf.is_async = is_async
        update(engine, seed=0)
        begin(engine, "in flight", prompt := engine.text(2 * BLOCK + 3))
        update(engine, seed=1)
        before = arrivals(engine)
        preempt_all(engine)
        engine.drain()
        assert (arrivals(engine) - before, engine.findings()) == ({"good": 1}, [])
        engine.generate({"new": prompt}, 1)
        assert engine.findings() == [("STALE_WEIGHTS", "new")]

    def test_a_late_verdict_on_old_kv_spares_the_blocks_that_have_been_used_again(self, engine, shelf):
        from kvcanary.serving.receipts import ArrivalChecker

        update(engine, seed=0)
        begin(engine, "in flight", engine.text(2 * BLOCK + 3))
        update(engine, seed=1)
        pool = engine.core.scheduler.kv_cache_manager.block_pool
        with mock.patch.object(ArrivalChecker, "_judge", return_value=None):  # as while a server has yet to answer
            preempt_all(engine)
            engine.drain()
            finish_transfers(engine)
            (arrival,) = engine.core.model_executor.driver_worker.worker.kvcanary._transfers._unjudged.values()
            every_block = pool.get_new_blocks(pool.get_num_free_blocks())
            pool.free_blocks([each for each in every_block if each.block_id in arrival.pages])
            engine.generate({"fresh": (prompt := engine.text(BLOCK + 1))}, 1)
            pool.free_blocks([each for each in every_block if each.ref_cnt])
        engine.generate({"lets the verdict come": engine.text(3)}, 1)
        assert arrival.was_stale
        engine.generate({"hits fresh KV": prompt}, 1)
        assert engine.findings() == []

    def test_a_resumed_request_that_began_after_the_update_is_not_excused(self, engine, shelf):
        update(engine, seed=0)
        prompt, _ = stored(engine, shelf, blocks=2)
        old = dict(shelf.blocks)
        shelf.blocks.clear()
        update(engine, seed=1)
        engine.forget()
        begin(engine, "late", prompt)
        shelf.blocks.update(old)  # as a replica that still has the old weights would
        preempt_all(engine)
        engine.drain()
        assert engine.findings() == [("STALE_WEIGHTS", "late")]

    def test_an_arrival_is_held_to_an_adapter_that_is_loaded_only_after_it(self, engine, shelf, tmp_path):
        from vllm.lora.request import LoRARequest

        first, second = (LoRARequest("tuned", seed, saved_adapter_files(tmp_path / str(seed), seed)) for seed in (1, 2))
        prompt = engine.text(BLOCK + 3)
        engine.generate({"writer": prompt}, 1, lora_request=first)
        engine.llm.llm_engine.remove_lora(1)
        assert load(engine, prompt, lora_request=second) == "STALE_WEIGHTS"

    def test_the_first_load_after_an_adapter_is_replaced_is_not_taken_for_an_old_hit(self, engine, shelf, tmp_path):
        from vllm.lora.request import LoRARequest

        def replaced(seed):
            path = saved_adapter_files(tmp_path, seed)
            engine.llm.llm_engine.add_lora(LoRARequest("in place", 3, path, load_inplace=True))
            return LoRARequest("in place", 3, path)

        prompt = engine.text(BLOCK + 3)
        engine.generate({"writer": prompt}, 1, lora_request=replaced(5))
        assert load(engine, engine.text(3), lora_request=replaced(6)) is None
        assert load(engine, prompt, lora_request=replaced(5)) == "good"


def test_abort_asks_a_server_only_once_and_keeps_a_bad_prompt_from_any_store_that_was_not_reset(shelf, tmp_path):
    from kvcanary.serving.receipts.ledgers import SharedLedger

    look_up = SharedLedger.look_up

    def at_once(ledger, keys):
        (answer := look_up(ledger, keys)).result()
        return answer

    several = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    several["kv_connector_extra_config"] = {"connectors": [SHELF]}
    with (
        receipt_server(tmp_path) as server,
        running(
            tiny_model("llama"), "abort", f"recompute=0,receipts={server.url}", kv_transfer_config=several
        ) as engine,
        mock.patch.object(SharedLedger, "look_up", autospec=True, side_effect=at_once) as asking,
    ):
        prompt, blocks = stored(engine, shelf, blocks=1)
        flip_a_bit(next(iter(blocks[0].values())))
        assert (load(engine, prompt), list(engine.last.outputs[0].token_ids)) == ("ARRIVAL_CHANGED", [])
        assert asking.call_count == 1  # on a GPU, a token would go out before a second answer was read

        finish_transfers(engine)
        assert engine.llm.reset_prefix_cache(reset_connector=True)
        # What vLLM's own proxy sends an engine that prefills.
        assert load(engine, prompt, transfer={"do_remote_decode": True, "remote_engine_id": None}) is None


def test_an_engine_that_prefills_sends_no_note_for_a_bad_arrival_or_a_damaged_hit(shelf):
    from shelf_connector import ShelfConnector

    def has_a_note(prompt):
        load(engine, prompt, transfer={"do_remote_decode": True})
        return "kvcanary" in engine.last.kv_transfer_params

    with (
        running(tiny_model("llama"), canary="recompute=0", kv_transfer_config=SHELF) as engine,
        mock.patch.object(
            ShelfConnector, "request_finished_all_groups", side_effect=lambda *_: (False, {"blocks": []})
        ),
    ):
        prompt, blocks = stored(engine, shelf, blocks=1)
        assert has_a_note(prompt)
        flip_a_bit(next(iter(blocks[0].values())))
        assert not has_a_note(prompt)

        prompt = engine.text(BLOCK + 3)
        assert has_a_note(prompt)
        damage_a_cached_block(engine)
        with late_findings():
            engine.add("victim", prompt, 1, transfer={"do_remote_decode": True})
            while not (outputs := engine.llm.llm_engine.step()):
                pass
        assert "kvcanary" not in outputs[0].kv_transfer_params
        assert ("KV_CHANGED", "victim") in engine.findings()

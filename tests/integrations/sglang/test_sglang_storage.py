"""KV that returns from HiCache's storage, here SGLang's own files, is held to its writer's receipts."""

import pytest
from integrations.sglang.models import saved_model
from integrations.sglang.rig import ON_GPU, hicache, needs_two, one_draft, running, storage, two_cores, very_slow
from receipt_server import eventually, receipt_server

pytestmark = pytest.mark.slow

EXACTLY = "recompute=0"  # so that every finding is the receipts'
IGNORING_SALTS = {"RIG_STORE_IGNORES_SALTS": "1", "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}
PAGES, LENGTH = 3, 51


def store(engine, folder, prompt, new_tokens=3, **arguments):
    """Gives its new files, the oldest first, and its output. The engine is left with nothing cached."""
    before = set(folder.rglob("*.bin"))
    output = engine.generate({"writer": prompt}, new_tokens, **arguments)["writer"]
    flush(engine)
    return sorted(set(folder.rglob("*.bin")) - before, key=lambda file: file.stat().st_mtime_ns), output["output_ids"]


def flush(engine):
    """SGLang refuses until its writes have ended."""
    eventually(lambda: engine.ask("succeeds", "flush_cache"))


def load(engine, prompt, **arguments):
    """The reasons that are found in loading it."""
    output = engine.generate({"reader": prompt}, 3, **arguments)["reader"]
    assert output["meta_info"]["cached_tokens_details"]["storage"] > 0
    found = engine.findings()
    assert {name for _, name in found} <= {"reader"}
    flush(engine)
    return {reason for reason, _ in found}


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 3 // 4 * 4] ^= 1
    file.write_bytes(data)


def zero(file):
    file.write_bytes(bytes(file.stat().st_size))


def swap(first, second):
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])


def with_variables(options, **variables):
    return options | {"variables": options["variables"] | variables}


def test_each_kind_of_bad_page_is_found_and_good_ones_pass(tmp_path):
    with running("llama", canary=EXACTLY, **with_variables(storage(tmp_path), **IGNORING_SALTS)) as engine:
        assert "KV that returns from storage" in engine.coverage()
        prompts = [engine.text(LENGTH) for _ in range(6)]
        good, flipped, zeroed, first, second, _ = (store(engine, tmp_path, each, salt="a")[0] for each in prompts)
        assert len(good) == PAGES
        assert (load(engine, prompts[0], salt="a"), engine.arrivals()) == (set(), (1, 0, 0))
        assert engine.stats()["tokens_arrived"] == 16 * PAGES

        flip_a_bit(flipped[1]), zero(zeroed[2]), swap(first[0], second[0])
        found = [load(engine, prompt, salt="a") for prompt in prompts[1:4]]
        assert found == [{"ARRIVAL_CHANGED"}, {"ARRIVAL_CHANGED"}, {"FOREIGN_ARRIVAL"}]
        assert load(engine, prompts[5], salt="b") == {"FOREIGN_ARRIVAL"}
        assert engine.arrivals() == (1, 4, 0)

        assert engine.ask("new_weights", saved_model("llama", seed=1), True)  # a flush leaves the store as it is
        assert load(engine, prompts[0], salt="a") == {"STALE_WEIGHTS"}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[needs_two, very_slow])])
def test_abort_lets_no_token_out_and_a_retry_does_not_load_the_page_again(tmp_path, ranks):
    """Not even from a store that ignores the cache's new key."""
    options = with_variables(storage(tmp_path), **IGNORING_SALTS, **two_cores() if ranks > 1 else {})
    with running("llama", "abort", EXACTLY, tp_size=ranks, **options) as engine:
        files, right = store(engine, tmp_path, prompt := engine.text(LENGTH))
        flip_a_bit(max(files, key=lambda file: file.stem[-3:]))  # the name ends in the rank
        for failed in engine.ask("each_alone", [engine.request(name, prompt, 3) for name in ("first", "second")]):
            assert (failed["meta_info"]["finish_reason"]["status_code"], failed["output_ids"]) == (503, [])
        assert sorted(engine.findings()) == [("ARRIVAL_CHANGED", "first"), ("ARRIVAL_CHANGED", "second")]
        retry = engine.generate({"retry": prompt}, 3)["retry"]
        assert (retry["output_ids"], retry["meta_info"]["cached_tokens"], engine.findings()) == (right, 0, [])


def test_no_receipt_vouches_for_a_bad_page_or_for_what_was_computed_from_it_or_by_old_weights(tmp_path):
    with running("llama", canary=EXACTLY, **storage(tmp_path)) as engine:
        zero(store(engine, tmp_path, prompt := engine.text(LENGTH))[0][-1])
        engine.generate({"reader": prompt}, 1)
        # A prompt's last page is always computed. The prefix cache then gives it the zeros in that page's place.
        engine.generate({"ends with that page": prompt[: 16 * PAGES]}, 1)
        assert engine.findings()[0] == ("ARRIVAL_CHANGED", "reader")
        flush(engine)
        assert (load(engine, prompt), engine.arrivals()) == ({"ARRIVAL_CHANGED"}, (0, 2, 0))

        (_, second), _ = store(engine, tmp_path, stem := engine.text(33), 1)
        sound = second.read_bytes()
        zero(second)
        prompt = stem + engine.text(34)
        assert load(engine, prompt) == {"ARRIVAL_CHANGED"}
        second.write_bytes(sound)
        assert (load(engine, prompt), engine.arrivals()) == (set(), (0, 3, 1))

        spanning = engine.request("spans an update", prompt := engine.text(2), 60)
        answer = engine.ask("new_weights_while_busy", spanning, saved_model("llama", seed=1), "in_place")["output_ids"]
        flush(engine)
        assert (load(engine, prompt + answer), engine.arrivals()) == (set(), (0, 3, 2))


def test_abort_fails_those_that_are_moved_onto_a_bad_page_and_no_others(tmp_path):
    options = with_variables(storage(tmp_path), RIG_PLANT="sglang_rig.timings:loader_follows_bystander")
    options |= {"prefill_max_requests": 1, "hicache_storage_backend_extra_config": '{"prefetch_threshold": 48}'}
    with running("llama", "abort", EXACTLY, **options) as engine:
        # The bystander is too short to fetch the two pages that it has in common with the loader.
        for bad_page, victims in (1, {"bystander", "loader"}), (2, {"loader"}):
            flip_a_bit(store(engine, tmp_path, prompt := engine.text(67))[0][bad_page])
            prompts = {"bystander": prompt[:32] + engine.text(5), "loader": prompt}
            outputs = engine.ask("each_alone", [engine.request(name, each, 8) for name, each in prompts.items()])
            assert sorted(engine.findings()) == [("ARRIVAL_CHANGED", name) for name in sorted(victims)]
            failed = {each["meta_info"]["id"] for each in outputs if len(each["output_ids"]) < 8}
            assert failed == victims


def test_pages_of_an_unguarded_writer_are_unverified_and_recomputed(tmp_path):
    """The store is attached while the engine runs, and pages are of one token."""
    options = storage(tmp_path) | {"page_size": 1}
    with running("llama", "off", **options) as writer:
        files = [store(writer, tmp_path, prompt)[0] for prompt in [writer.text(LENGTH) for _ in range(3)]]
    with running("llama", variables=options["variables"], **hicache()) as engine:
        assert engine.ask("attach_storage", options["hicache_storage_backend_extra_config"], "wait_complete")[0]
        good, swapped, zeroed, own = (engine.text(LENGTH) for _ in range(4))
        assert (load(engine, good), engine.arrivals(), engine.recomputed()) == (set(), (0, 0, 1), 1)
        for first, second in zip(files[1], files[2], strict=False):
            swap(first, second), zero(second)
        assert load(engine, swapped) == {"RECOMPUTE_MISMATCH"}
        assert load(engine, zeroed) == {"ARRIVAL_CHANGED"}  # it takes no receipt to tell that no model wrote zeros
        # Only whole runs are stored, since files that were written in one tick of the clock come in any order.
        flip_a_bit(store(engine, tmp_path, own[: 16 * PAGES], 1)[0][20])
        assert load(engine, own) == {"ARRIVAL_CHANGED"}


@very_slow
def test_engines_that_share_a_store_and_their_receipts(tmp_path, tmp_path_factory):
    with receipt_server(tmp_path_factory.mktemp("redis")) as server:
        canary = f"{EXACTLY},receipts={server.url}"
        with running("llama", canary=canary, **storage(tmp_path)) as writer:
            prompts = [writer.text(LENGTH) for _ in range(3)]
            files = [store(writer, tmp_path, prompt)[0] for prompt in prompts]
        flip_a_bit(files[1][0])
        with running("llama", canary=canary, **storage(tmp_path)) as reader:
            assert [load(reader, prompt) for prompt in prompts[:2]] == [set(), {"ARRIVAL_CHANGED"}]
            server.kill()
            assert (load(reader, prompts[2]), reader.arrivals()) == (set(), (1, 1, 1))


@very_slow
def test_a_busy_engine_that_evicts_to_the_store_is_clean(tmp_path):
    with running("llama", **storage(tmp_path) | {"hicache_ratio": 1.5}) as engine:
        for _ in range(2):
            engine.serve_a_mix(20, stems=(60,) * 10, most_new=6)
        good, bad, unverified = engine.arrivals()
        assert (good > 0, bad, unverified) == (True, 0, 0)


def test_recurrent_states_on_the_host_and_in_the_store(tmp_path):
    options = storage(tmp_path) | {"max_mamba_cache_size": 24, "disable_overlap_schedule": True, "page_size": 1}
    options |= {"attention_backend": "torch_native"} | ({} if ON_GPU else {"hicache_mem_layout": "page_first_direct"})
    variables = {} if ON_GPU else {"SGLANG_MAMBA_CONV_DTYPE": "float32"}
    with running("lfm2", canary=EXACTLY, **with_variables(options, **variables)) as engine:
        assert "recurrent state" in engine.coverage()
        prompts, states = [engine.text(32) for _ in range(4)], []
        for prompt in prompts:
            states.append(next(file for file in store(engine, tmp_path, prompt, 1)[0] if "mamba" in file.name))
        prompts = [prompt + engine.text(3) for prompt in prompts]
        assert (load(engine, prompts[0]), engine.arrivals()) == (set(), (1, 0, 0))
        zero(states[1]), swap(states[2], states[3])
        assert [load(engine, prompt) for prompt in prompts[1:3]] == [{"ARRIVAL_CHANGED"}] * 2

        engine.generate({"reader": prompts[1]}, 1)
        engine.generate({"computes the state that the prefix cache has": prompts[1][:32]}, 1)
        assert engine.findings()[0] == ("ARRIVAL_CHANGED", "reader")
        flush(engine)
        assert load(engine, prompts[1]) == {"ARRIVAL_CHANGED"}

        for prompt in (prompts := [engine.text(60) for _ in range(6)]):  # the last ones push the first to the host
            engine.generate({"filler": prompt}, 1)
        output = engine.generate({"returns": prompts[0] + engine.text(2)}, 2)["returns"]
        assert (output["meta_info"]["cached_tokens_details"]["host"], engine.findings()) == (60, [])
        engine.generate({"victim:state_damaged_on_the_host": prompts[1] + engine.text(2)}, 2)
        assert ("KV_CHANGED", "victim:state_damaged_on_the_host") in engine.findings()


@very_slow
def test_a_draft_models_pages(tmp_path):
    options = with_variables(storage(tmp_path) | one_draft("EAGLE"), **storage(tmp_path)["variables"])
    with running("llama", canary=EXACTLY, **options) as engine:
        files, _ = store(engine, tmp_path, prompt := engine.text(20))
        assert (load(engine, prompt), engine.arrivals()) == (set(), (1, 0, 0))
        flip_a_bit(next(file for file in files if "draft" in file.name))
        assert load(engine, prompt) == {"ARRIVAL_CHANGED"}


def test_with_pages_of_one_token_an_unverified_edge_does_not_spread_over_a_chat(tmp_path):
    with running("llama", canary=EXACTLY, **storage(tmp_path) | {"page_size": 1}) as engine:
        system = engine.text(40)
        store(engine, tmp_path, system + engine.text(10), 1)
        chat = system
        for _ in range(3):
            output = engine.generate({"turn": (chat := chat + engine.text(20))}, 3)["turn"]
            chat += output["output_ids"]
            flush(engine)
        assert (engine.findings(), engine.arrivals(), engine.stats()["tokens_unverified"]) == ([], (2, 0, 1), 8)

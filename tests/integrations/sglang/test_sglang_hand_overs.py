"""A prefill and a decode engine over real NIXL: what arrives is held to the seal that came with it."""

import json

import pytest
from integrations.sglang.models import saved_adapter, saved_model, with_other_norms
from integrations.sglang.rig import (
    ON_GPU,
    EngineDiedError,
    disaggregated,
    free_port,
    hicache,
    needs_two,
    one_draft,
    running,
    storage,
    two_cores,
    very_slow,
)
from receipt_server import eventually, receipt_server

pytestmark = pytest.mark.slow

EXACTLY = "recompute=0"  # so that every finding is the seal's
STATES = {"max_mamba_cache_size": 24, "disable_overlap_schedule": True, "attention_backend": "torch_native"}
STATES["variables"] = {} if ON_GPU else {"SGLANG_MAMBA_CONV_DTYPE": "float32"}


def serve_healthy(pair, lengths, new_tokens=4, stem=()):
    decode = pair.decode
    requests = [decode.request(f"r{n}", [*stem, *decode.text(length)], new_tokens) for n, length in enumerate(lengths)]
    outputs = pair.serve(requests)
    assert [each["meta_info"]["completion_tokens"] for each in outputs] == [new_tokens] * len(lengths)
    assert (decode.findings(), decode.stats()["identity_unchecked"]) == ([], 0)
    return outputs


def strike(pair, bug, length=30):
    """The reasons that are found. A healthy request goes along, and none may name it."""
    decode, name = pair.decode, f"transfer:{bug}"
    pair.serve([decode.request(each, decode.text(length), 2) for each in ("neighbour", name)])
    found = decode.findings()
    assert {who for _, who in found} <= {name}
    return {reason for reason, _ in found}


def cross(pair, **changes):
    """The router gives the prefill engine another request, of the same length. Gives the reasons that are found."""
    request = pair.decode.request(f"another {[*changes]}", pair.decode.text(30), 2, salt="a")
    pair.serve([request], prefilled=[request | changes])
    found = pair.decode.findings()
    assert {who for _, who in found} <= {request["rid"]}
    return [reason for reason, _ in found]


def test_each_kind_of_bad_hand_over_is_found_and_good_ones_pass():
    with disaggregated("llama", canary=EXACTLY, page_size=4) as pair:
        stem = pair.decode.text(20)
        for _ in range(2):  # the second time, the stem is in the prefill engine's cache. 90 tokens are two chunks
            serve_healthy(pair, [1, 7, 70], stem=stem)
        assert (pair.decode.arrivals(), pair.decode.stats()["tokens_arrived"]) == ((6, 0, 0), 2 * 138)
        for bug in ("flipped_bit", "late_layer", "swapped_tokens"):
            assert strike(pair, bug) == {"ARRIVAL_CHANGED"}, bug
        for changes in ({"input_ids": pair.decode.text(30)}, {"cache_salt": "b"}):
            assert cross(pair, **changes) == ["FOREIGN_ARRIVAL"]
        assert (pair.decode.arrivals(), pair.prefill.findings()) == ((9, 5, 0), [])

        decode = pair.decode
        pair.serve([decode.request(name, decode.text(24), 12) for name in ("neighbour", "victim:foreign_row")])
        assert ("WRONG_PREFIX", "victim:foreign_row") in decode.findings()  # it is checked from its arrival on


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[needs_two, very_slow])])
def test_abort_lets_no_token_out_and_keeps_it_from_the_prefix_cache(ranks):
    options = {"decode": {"disaggregation_decode_enable_radix_cache": True}, "tp_size": ranks}
    with disaggregated("llama", "abort", variables=two_cores() if ranks > 1 else {}, **options) as pair:
        decode = pair.decode
        stem = decode.text(20)
        for _ in range(2):
            serve_healthy(pair, [5], stem=stem)
        assert (decode.stats()["tokens_arrived"], decode.recomputed()) == (25 + 5, 2)

        request = decode.request("transfer:flipped_bit_on_the_last_rank", decode.text(30), 3)
        failed, neighbour = pair.serve([request, decode.request("neighbour", decode.text(9), 3)])
        assert (failed["meta_info"]["finish_reason"]["status_code"], failed["output_ids"]) == (503, [])
        assert (decode.findings(), len(neighbour["output_ids"])) == ([("ARRIVAL_CHANGED", request["rid"])], 3)
        before = decode.stats()["tokens_arrived"]
        (retry,) = pair.serve([request | {"rid": "retry"}])
        assert (len(retry["output_ids"]), decode.findings(), decode.stats()["tokens_arrived"] - before) == (3, [], 30)


def test_an_unguarded_prefill_engine_is_unverified_and_recomputed():
    with disaggregated("llama", prefill={"mode": "off"}) as pair:
        decode = pair.decode
        serve_healthy(pair, [9, 30])
        assert (decode.arrivals(), decode.recomputed()) == ((0, 0, 2), 2)
        assert "a prefill worker that is not guarded" in decode.log()
        assert cross(pair, input_ids=decode.text(30)) == ["RECOMPUTE_MISMATCH"]


def test_kv_that_sglang_makes_up_is_no_arrival():
    """As in its warm-up and health checks: none is sent, and a request reads whatever its slots hold."""
    options = {"disaggregation_mode": "decode", "disaggregation_transfer_backend": "fake"}
    address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": free_port(), "bootstrap_room": 1}
    with running("llama", variables={"RIG_FAKE_HOST": "127.0.0.1"}, num_reserved_decode_tokens=2, **options) as engine:
        engine.ask("each_alone", [engine.request("warm-up", engine.text(9), 3) | address])
        assert (engine.findings(), engine.arrivals(), engine.stats()["digests_checked"]) == ([], (0, 0, 0), 3)


@pytest.mark.parametrize("backup", ["cpu_tensor", pytest.param("host_pool", marks=very_slow)])
def test_a_retracted_request_is_held_to_its_own_kv(backup):
    options = {"disaggregation_decode_retraction_backup": backup, "max_total_tokens": 48}
    options |= {} if ON_GPU else {"hicache_io_backend": "direct", "hicache_mem_layout": "layer_first"}
    options["variables"] = {"RIG_SLOWNESS": "10"}  # or on a GPU the first request may end before the last has arrived
    with disaggregated("llama", decode=options) as pair:
        decode = pair.decode
        outputs = serve_healthy(pair, [9, 10, 11], new_tokens=12)
        retractions = sum(each["meta_info"]["num_retractions"] for each in outputs)
        assert (retractions > 0, decode.arrivals()) == (True, (3 + retractions, 0, 0))
        if backup == "cpu_tensor":
            pair.serve([decode.request(f"damaged while retracted {n}", decode.text(9), 12) for n in range(3)])
            assert {reason for reason, _ in decode.findings()} == {"ARRIVAL_CHANGED"}


@very_slow
@pytest.mark.parametrize("backup", ["cpu_tensor", "host_pool"])
def test_a_retracted_request_need_not_get_its_drafts_kv_back(backup):
    options = {"disaggregation_decode_retraction_backup": backup, "max_total_tokens": 56}
    options |= {} if ON_GPU else {"hicache_io_backend": "direct", "hicache_mem_layout": "layer_first"}
    with disaggregated("llama", canary=EXACTLY, decode=options, **one_draft("EAGLE")) as pair:
        retractions = sum(each["meta_info"]["num_retractions"] for each in serve_healthy(pair, [9, 10, 11], 14))
        assert (retractions > 0, pair.decode.arrivals()) == (True, (3 + retractions, 0, 0))


@very_slow
def test_a_second_prefill_is_asked_for_under_the_requests_own_key(tmp_path):
    """And not under the one that an earlier violation has made the decode engine give it."""
    asked = tmp_path / "request"
    variables = {"RIG_PLANT": "sglang_rig.timings:second_prefills_are_asked_by_file", "RIG_SECOND_PREFILL": str(asked)}
    options = {"disaggregation_decode_enable_radix_cache": True, "variables": variables}
    with disaggregated("llama", "abort", EXACTLY, decode=options) as pair:
        prefill, decode = pair.prefill, pair.decode
        assert strike(pair, "flipped_bit") == {"ARRIVAL_CHANGED"}
        request = decode.request("healthy", decode.text(20), 60) | pair.new_room()
        prefill.tell("each_alone", [request])
        decode.tell("new_weights_while_busy", request, saved_model("llama"), "retract")
        prefill.answer()
        eventually(asked.exists)
        prefill.ask("as_the_server_would", json.loads(asked.read_text()))
        assert (len(decode.answer()["output_ids"]), decode.findings()) == (60, [])


def test_a_seal_waits_for_slots_that_the_next_prefill_is_loading():
    options = hicache() | {"prefill_max_requests": 1}
    options["variables"] = {"RIG_PLANT": "sglang_rig.timings:records_lag_behind_loads"}
    with disaggregated("llama", canary=EXACTLY, prefill=options) as pair:
        decode, stem = pair.decode, pair.decode.text(40)
        for number, prompt in enumerate([stem, *(decode.text(60) for _ in range(5))]):  # the stem goes to the host
            pair.serve([decode.request(f"filler {number}", prompt, 1)])
        # A hit of under ten tokens on the host is computed again. The prefix cache then gives it the loader's slots.
        prompts = {"bystander": stem[:8] + decode.text(12), "loader": stem + decode.text(5)}
        _, loader = pair.serve([decode.request(name, prompt, 2) for name, prompt in prompts.items()])
        assert loader["meta_info"]["cached_tokens_details"]["host"] > 0
        assert (decode.findings(), decode.arrivals()[1:]) == ([], (0, 0))


def test_recurrent_state():
    with disaggregated("lfm2", **STATES) as pair:
        assert "recurrent state" in pair.decode.coverage()
        serve_healthy(pair, [5, 70])
        assert (pair.decode.arrivals(), pair.decode.recomputed()) == ((2, 0, 0), 2)
        assert strike(pair, "flipped_bit_in_the_state") == {"ARRIVAL_CHANGED"}


@very_slow
def test_a_sliding_window():
    options = {"swa_full_tokens_ratio": 1.0, "attention_backend": "triton", "variables": {"RIG_WHOLE_WINDOW": "1"}}
    with disaggregated("gemma2", **options) as pair:
        serve_healthy(pair, [5, 30], new_tokens=3)
        assert pair.decode.arrivals() == (2, 0, 0)
        assert strike(pair, "flipped_bit_in_the_window", length=6) == {"ARRIVAL_CHANGED"}


@very_slow
def test_a_draft_models_kv():
    with disaggregated("llama", **one_draft("EAGLE")) as pair:
        serve_healthy(pair, [6])
        assert strike(pair, "flipped_bit_in_the_drafts", length=5) == {"ARRIVAL_CHANGED"}


@very_slow
@needs_two
@pytest.mark.parametrize("shares_receipts", [False, True])
def test_between_shardings(tmp_path_factory, shares_receipts):
    """The seal shows whose KV it is. Only shared receipts can vouch for the bytes."""
    with receipt_server(tmp_path_factory.mktemp("redis")) as server:
        canary = f"{EXACTLY},receipts={server.url}" if shares_receipts else EXACTLY
        with disaggregated("llama", canary=canary, prefill={"tp_size": 2, "variables": two_cores()}) as pair:
            serve_healthy(pair, [9, 30])
            assert pair.decode.arrivals() == ((2, 0, 0) if shares_receipts else (0, 0, 2))
            assert strike(pair, "flipped_bit") == ({"ARRIVAL_CHANGED"} if shares_receipts else set())
            assert cross(pair, cache_salt="b") == ["FOREIGN_ARRIVAL"]


@very_slow
def test_another_adapter_and_another_checkpoint():
    """Each engine gives an adapter that is loaded while it runs an id of its own."""
    options = {"enable_lora": True, "max_lora_rank": 16, "lora_target_modules": ["q_proj", "k_proj", "v_proj"]}
    options["lora_backend"] = "triton" if ON_GPU else "torch_native"
    with disaggregated("llama", canary=EXACTLY, **options) as pair:
        decode, adapter = pair.decode, saved_adapter()
        for engine in (pair.prefill, decode):
            assert engine.ask("succeeds", "load_lora_adapter", "first", adapter)
        pair.serve([decode.request("adapted", decode.text(9), 2) | {"lora_path": "first"}])
        assert (decode.findings(), decode.arrivals()) == ([], (1, 0, 0))
        assert cross(pair, lora_path="first") == ["FOREIGN_ARRIVAL"]

        assert pair.prefill.ask("new_weights", with_other_norms(saved_model("llama")), True)
        assert cross(pair) == ["STALE_WEIGHTS"]


@very_slow
def test_a_bad_page_in_the_prefill_engines_store_reaches_no_client(tmp_path):
    with disaggregated("llama", "abort", EXACTLY, page_size=16, prefill=storage(tmp_path)) as pair:
        request = pair.decode.request("first", pair.decode.text(40), 3)
        (right,) = pair.serve([request])
        eventually(lambda: pair.prefill.ask("succeeds", "flush_cache"))
        file = next(tmp_path.rglob("*.bin"))
        file.write_bytes(bytes(file.stat().st_size))
        (failed,) = pair.serve([request | {"rid": "second"}])
        assert (failed["meta_info"]["finish_reason"]["type"], failed["output_ids"]) == ("abort", [])
        assert pair.prefill.findings() == [("ARRIVAL_CHANGED", "second")]
        assert pair.serve([request | {"rid": "retry"}])[0]["output_ids"] == right["output_ids"]


@very_slow
def test_a_prefill_engine_shares_no_receipt_for_a_page_from_its_store(tmp_path, tmp_path_factory):
    with receipt_server(tmp_path_factory.mktemp("redis")) as server:
        canary = f"{EXACTLY},receipts={server.url}"
        with disaggregated("llama", canary=canary, page_size=16, prefill=storage(tmp_path)) as pair:
            request = pair.decode.request("writer", pair.decode.text(40), 1)
            pair.serve([request])
            for name in ("first", "second"):
                eventually(lambda: pair.prefill.ask("succeeds", "flush_cache"))
                file = min(tmp_path.rglob("*.bin"))
                file.write_bytes(bytes(file.stat().st_size))
                good, _, _ = pair.decode.arrivals()
                pair.serve([request | {"rid": name}])
                assert pair.prefill.findings() == [("ARRIVAL_CHANGED", name)]
                assert pair.decode.arrivals()[0] == good  # nor does its seal vouch for it
                pair.serve([request | {"rid": "hits the device"}])


@very_slow
def test_raise_stops_the_decode_engine():
    with disaggregated("llama", "raise", EXACTLY) as pair, pytest.raises(EngineDiedError, match="FOREIGN_ARRIVAL"):
        cross(pair, cache_salt="b")

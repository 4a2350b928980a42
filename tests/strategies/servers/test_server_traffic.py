from collections import Counter
from dataclasses import replace
from itertools import combinations
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from kvcanary.strategies import server_traffic
from kvcanary.strategies._engines.sources import Seeded
from kvcanary.strategies._fuzz.shrinking import shrink
from kvcanary.strategies._servers.editing import cut, joined, simpler_traffic
from kvcanary.strategies._servers.traffic import ServerSize, draw_traffic, themes_for

SIZE = ServerSize(
    page_size=16, chunk_size=64, pool_tokens=512, max_running=4, max_seq_len=256, adapters=2, reserves_new_tokens=False
)


def drawn(theme, seed, size=SIZE):
    return draw_traffic(size, Seeded(Random(seed)), theme)


def tokens(prompt, seed=0):
    return [
        token for passage in prompt for token in ([-1] * passage.length if passage.is_answer else passage.made_up(seed))
    ]


def in_common(first, second):
    return [*map(int.__eq__, first, second), False].index(False)


@settings(max_examples=15)
@given(st.data())
def test_traffic_fits_the_size_that_was_given(data):
    traffic = data.draw(server_traffic(max_seq_len=64, adapters=1))
    assert all(request.prompt_len + request.new_tokens < 64 for request in traffic.requests)
    assert {request.adapter for request in traffic.requests} <= {None, 0}


def test_every_theme_fits_a_server_of_any_size():
    random = Random(0)
    for seed in range(40):
        size = ServerSize(
            page_size=random.choice((1, 16, 64, 528)),
            chunk_size=random.choice((1, 64, 8192, 1 << 20)),
            pool_tokens=random.choice((32, 500, 40_000, 300_000, 1 << 30)),
            max_running=random.choice((1, 4, 1024)),
            max_seq_len=random.choice((16, 256, 8192, 10_000_000)),
            adapters=random.choice((0, 9)),
            reserves_new_tokens=seed % 2 == 0,
        )
        for theme in themes_for(size):
            requests = drawn(theme, seed, size).requests
            assert max(each.prompt_len + each.new_tokens for each in requests) < min(size.max_seq_len, size.pool_tokens)


def test_an_impossible_size_is_refused():
    with pytest.raises(InvalidArgument, match="page_size must be from 1"):
        server_traffic(page_size=0)


def test_one_round_of_themes_has_every_kind_of_traffic():
    seen = Counter()
    for traffic in (drawn(theme, 0) for theme in themes_for(SIZE)):
        for request in traffic.requests:
            seen[f"{(request.prompt_len + 1) % 16 - 1} past a page"] += 1
            seen["samples"] += request.samples > 1
            seen["early stop"] += request.may_stop
            seen["next turn"] += any(passage.is_answer for passage in request.prompt)
            for passage in (each for each in request.prompt if each.is_answer):
                turn = traffic.requests[passage.text]
                seen[f"a turn that ended {(turn.prompt_len + turn.new_tokens + 1) % 16 - 1} past a page"] += 1
            seen["early hang-up"] += request.hang_up_tokens == 0
            seen["late hang-up"] += bool(request.hang_up_tokens)
        for one, other in combinations(traffic.requests, 2):
            first, second = tokens(one.prompt), tokens(other.prompt)
            shared = in_common(first, second)
            seen["repeat"] += first == second
            seen["other salt"] += shared > 16 and one.salt != other.salt
            seen["other adapter"] += shared > 16 and one.adapter != other.adapter
            seen["one token off"] += shared >= 15 and sum(map(int.__ne__, first, second)) == 1
            seen["same page later"] += shared < 16 and len(first) > 32 and first[16:32] == second[16:32]
    wanted = {"samples", "early stop", "next turn", "early hang-up", "late hang-up", "repeat", "other salt"}
    wanted |= {"other adapter", "one token off", "same page later", *(f"{off} past a page" for off in (-1, 0, 1))}
    wanted |= {f"a turn that ended {off} past a page" for off in (-1, 0, 1)}
    assert wanted - set(+seen) == set()


@pytest.mark.parametrize(
    "size", [SIZE, replace(SIZE, pool_tokens=65536, max_seq_len=8192, max_running=256, chunk_size=8192)]
)
def test_a_crowd_fits_the_pool_until_it_grows(size):
    for seed in range(20):
        first, *others = drawn("crowd", seed, size).requests
        crowd = [first, *others[: [each.wait for each in others].index(1)]]
        shared = (len(crowd) - 1) * (len(first.prompt) - 1)
        pages = [
            sum(-(-(each.prompt_len + grown * each.new_tokens) // 16) for each in crowd) - shared for grown in (0, 1)
        ]
        assert pages[0] <= size.pool_tokens // 16 < pages[1]


def test_cutting_is_slicing():
    prompt = max((request.prompt for request in drawn("family", 0).requests), key=len)
    for start, end in combinations(range(0, 150, 7), 2):
        assert tokens(cut(prompt, start, end)) == tokens(prompt)[start:end]


def test_joined_cases_keep_their_own_sharing_and_have_no_other():
    def sharing(ones, others):
        return [in_common(tokens(a.prompt), tokens(b.prompt)) for a in ones for b in others]

    part = drawn("family", 0)
    count = len(part.requests)
    whole = joined([part, part]).requests
    assert [n // 8 for n in sharing(whole[count:], whole[count:])] == [n // 8 for n in sharing(*[part.requests] * 2)]
    assert max(sharing(whole[:count], whole[count:])) < 3
    assert min(each.text for request in whole[count:] for each in request.prompt if each.is_answer) >= count


def test_shrinking_takes_few_tries():
    def fails(traffic):
        tries.append(traffic)
        pairs = combinations(traffic.requests, 2)
        if found := any(a.salt != b.salt and tokens(a.prompt)[:17] == tokens(b.prompt)[:17] for a, b in pairs):
            failing.append(traffic)
        return found

    tries, failing = [], []
    shrink(drawn("family", 0), fails, lambda traffic: simpler_traffic(traffic, 16))
    assert [(each.new_tokens, each.adapter, each.samples) for each in failing[-1].requests] == [(1, None, 1)] * 2
    assert len(tries) < 50

"""A window's flat list, translated through a slot mapping: by plain arithmetic, its twin and its kernel."""

import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from kvcanary.serving.windows import WindowList

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, MAPPED = 1100, 50  # a row is longer than the kernel's tile
REQUEST = st.tuples(st.integers(-1, 4), st.integers(-1, WIDTH + 1), st.integers(-1, 40))  # row, prefix, new tokens


def listed(requests, window, backend, height=4, most_tokens=160):
    generator = torch.Generator().manual_seed(0)
    table = torch.randint(-1, MAPPED + 1, (height, WIDTH), generator=generator, dtype=torch.int32)
    mapping = torch.randperm(MAPPED, generator=generator)
    made = WindowList(table.to(DEVICE), mapping.to(DEVICE), window, most_tokens, backend == "triton")
    made.fill(*torch.tensor(requests, device=DEVICE).T.contiguous())
    bounds, table, mapping = made.bounds.tolist(), table.tolist(), mapping.tolist()
    for place, (row, prefix, new) in enumerate(requests):
        sound = prefix >= 0 and 0 <= new <= WIDTH - prefix
        positions = range(max(0, prefix - window + 1), prefix + new) if sound else ()
        entries = [table[row][position] if 0 <= row < height else -1 for position in positions]
        wanted = [mapping[entry] if 0 <= entry < MAPPED else -1 for entry in entries]
        yield made.slots[bounds[place] : bounds[place + 1]].tolist(), wanted


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(REQUEST, min_size=1, max_size=4), st.sampled_from([1, 2, 20, 1050, 1 << 40]))
@example([(1, WIDTH - 3, 3), (2, 0, 5)], 1050)
def test_each_list_is_its_window_translated(backend, requests, window):
    for found, wanted in listed(requests, window, backend):
        assert found == wanted


def test_more_requests_than_a_tile(backend, monkeypatch):
    if backend == "triton":
        monkeypatch.setattr("kvcanary.kernels.window_list._TILE", 2)
    for found, wanted in listed([(row, 3 * row, 2) for row in range(7)], 5, backend, height=7):
        assert found == wanted


def test_a_list_stops_where_its_room_ends(backend):
    ((found, wanted),) = listed([(0, 0, 40)], 2, backend, most_tokens=6)
    assert found == wanted[:10]

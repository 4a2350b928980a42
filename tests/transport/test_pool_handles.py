"""The wire form of a handle."""

import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcanary.transport import Handle

WIRE = (
    b'{"version":1,"pool_id":"0123456789abcdef0123456789abcdef","secret":"55555555555555555555555555555555",'
    b'"row":2,"generation":9,"offset":512,"tensors":[["bfloat16",[3,50]],["int64",[]]]}'
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.just("int64"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=1),
    max_leaves=6,
)


def edited(**changes):
    return json.dumps(json.loads(WIRE) | changes).encode()


def test_version_1_reads_and_writes_exactly():
    handle = Handle.from_bytes(WIRE)
    assert (handle.offset, handle.tensors) == (512, (("bfloat16", (3, 50)), ("int64", ())))
    assert handle.nbytes == 512 + 256
    assert handle.to_bytes() == WIRE
    assert {pickle.loads(pickle.dumps(handle))} == {handle}
    assert handle.secret not in repr(handle)


def test_the_largest_handle_fits_the_wire_limit():
    handle = Handle.from_bytes(edited(tensors=[["float4_e2m1fn_x2", [10] * 18 + [1] * 6]] * 4096))
    assert Handle.from_bytes(handle.to_bytes()) == handle


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (WIRE[:-1], "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 200_000, "not valid JSON"),
        (b" " * (2 << 20), "at most 1048576 bytes"),
        (WIRE.decode(), "data must be bytes"),
        (b"[]", "must be a JSON object"),
        (edited(version=2), "version must be 1, got 2"),
        (edited(version=True), "version must be 1, got True"),
        (edited(extra=1), "exactly the keys"),
        (edited(pool_id="../x"), "pool_id must be 32 hexadecimal digits"),
        (edited(secret="5" * 32 + "\n"), "secret must be 32 hexadecimal digits"),
        (edited(row=1 << 16), "row must be from 0 to 65535"),
        (edited(generation=0), "generation must be from 1"),
        (edited(offset=-256), "offset must be from 0"),
        (edited(offset=1.0), "offset must be an integer"),
        (edited(tensors=[]), "from 1 to 4096 tensors"),
        (edited(tensors=[["load", [1]]]), "unsupported dtype 'load'"),
        (edited(tensors=[["int8", [-1, -1]]]), "impossible shape"),
        (edited(tensors=[["int8", [0, 1 << 62, 4]]]), "impossible shape"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_damaged_handle_is_refused(data, message):
    with pytest.raises(ValueError, match=f"^kv-canary: .*{message}"):
        Handle.from_bytes(data)


@given(st.sampled_from(list(json.loads(WIRE))), JSON, st.booleans())
def test_any_value_in_any_field_is_kept_or_refused(key, value, nested):
    data = edited(**{key: [["int64", value]] if nested else value})
    try:
        outcome = json.loads(Handle.from_bytes(data).to_bytes()) == json.loads(data)
    except ValueError as error:
        outcome = str(error).startswith("kv-canary: ")
    assert outcome

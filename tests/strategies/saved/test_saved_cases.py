"""Saved cases open as people save them, and anything else is refused clearly."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcanary import cli
from kvcanary.strategies import (
    BatchCase,
    FaultCase,
    InvalidBatch,
    KVLayout,
    LayerCase,
    PoolConfig,
    RequestCase,
    load_case,
    save_case,
)
from kvcanary.strategies._fuzz.suite import FromSeed
from kvcanary.strategies._saved import files as _saved
from kvcanary.strategies._saved.codec import encode
from kvcanary.strategies._saved.registry import CASE_TYPES, VERSION_1_TYPES, name_in_files
from kvcanary.strategies._selftest.properties import PROPERTIES

SAMPLES = Path(__file__).parents[2] / "samples"
TEXT = (SAMPLES / "case-v1.json").read_text()
CASE = FaultCase(
    "flipped_bit", BatchCase((RequestCase(5, 2),), page_size=2), KVLayout((LayerCase("bfloat16"),)), (3, 0), 7
)
EVERY_TYPE = json.loads((SAMPLES / "every-case-v1.json").read_text())
STEPS = json.loads((SAMPLES / "steps-v1.json").read_text())
# Releases wrote these, so never edit one. A type that is added later gets a further file.
VERSION_2 = [each for path in sorted(SAMPLES.glob("every-case-v2*.json")) for each in json.loads(path.read_text())]


def test_the_sample_opens_and_replays(capsys):
    assert load_case(SAMPLES / "case-v1.json") == CASE
    assert cli.main(["replay", str(SAMPLES / "case-v1.json")]) == 0
    assert "Passed: planted faults" in capsys.readouterr().out


def parsed(document):
    return _saved.parse(json.dumps(document).encode())


def test_a_sample_of_every_type_of_version_1_opens_and_is_saved_again_alike():
    assert {each["case"]["type"] for each in EVERY_TYPE} >= {name_in_files(each) for each in VERSION_1_TYPES}
    for saved in map(parsed, EVERY_TYPE):
        assert _saved.parse(_saved.dumps(*saved).encode()) == saved


def holds_all_of(new, old):
    if isinstance(old, dict):
        return all(name in new and holds_all_of(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds_all_of, new, old))
    return new == old


def test_a_type_that_has_not_been_replaced_keeps_every_value():
    replaced = {name_in_files(each) for each in VERSION_1_TYPES}
    for document in (each for each in EVERY_TYPE if each["case"]["type"] not in replaced):
        assert holds_all_of(encode(parsed(document).case), document["case"]), document["case"]["type"]


def test_every_type_has_a_sample_of_version_2():
    assert {each["case"]["type"] for each in VERSION_2} >= set(map(name_in_files, CASE_TYPES))


@pytest.mark.parametrize("document", VERSION_2, ids=lambda each: each["case"]["type"])
def test_a_sample_of_version_2_keeps_every_value(document):
    assert holds_all_of(json.loads(_saved.dumps(*parsed(document))), document | {"version": _saved.VERSION})


def test_the_case_of_an_incident_keeps_its_values_and_its_prompts():
    path = SAMPLES / "incident-case-v2.json"
    case, name, _ = _saved.read_file(path)
    assert name == "server traffic"
    assert holds_all_of(encode(case), json.loads(path.read_text())["case"])
    texts = [[part.made_up(case.seed) for part in each.prompt if not part.is_answer] for each in case.requests]
    assert hashlib.sha256(repr(texts).encode()).hexdigest()[:16] == "9423a15669ac4584"


@pytest.mark.parametrize("name", PROPERTIES)
@given(data=st.data())
def test_every_property_round_trips(name, data):
    cases = PROPERTIES[name].cases
    case = data.draw(st.randoms(use_true_random=True).map(cases.draw) if isinstance(cases, FromSeed) else cases())
    assert _saved.parse(_saved.dumps(case, name).encode()) == (case, name, ())


def test_a_finding_keeps_the_earlier_cases_that_it_needs(tmp_path):
    earlier = ((CASE.batch, "healthy steps"), (CASE.kv, None))
    path = _saved.save_finding(tmp_path, CASE, "planted faults", earlier)
    assert _saved.read_file(path) == (CASE, "planted faults", earlier)
    assert load_case(path) == CASE


@pytest.mark.parametrize(
    ("version", "earlier", "cause"),
    [
        (1, [], "unknown key 'earlier'"),
        (2, {}, "earlier must be a list of at most 4096"),
        (2, [{}] * 5000, "earlier must be a list of at most 4096"),
        (2, [{"cases": 1}], r"earlier\[0\] must be an object with the keys"),
        (2, [{"case": {"type": "BatchCase"}}], r"earlier\[0\].case lacks the field 'requests'"),
    ],
)
def test_bad_earlier_cases_are_refused(version, earlier, cause):
    with pytest.raises(ValueError, match=cause):
        parsed(json.loads(TEXT) | {"version": version, "earlier": earlier})


BY_HAND = """{"case": {"type": "FaultCase", "where": 7.0, "kind": "flipped_bit", "victim": [3, 0],
  "batch": {"requests": [{"prefix_len": 5, "extend_len": 2}], "page_size": 2},
  "kv": {"layers": [{"dtype": "bfloat16"}]}},
\t"version" : 1, "format": "kvcanary-case"}  \n\n"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", [TEXT, TEXT.replace("\n", "\r\n"), BY_HAND], ids=["clean", "crlf", "by hand"])
def test_as_people_save_it(text, encoding):
    assert _saved.parse(text.encode(encoding)).case == CASE


@pytest.mark.parametrize(
    ("case", "field"),
    [({"type": "BatchCase"}, "requests"), ({"type": "KVLayout"}, "layers"), ({"type": "Lengths"}, "pairs")],
)
def test_a_list_that_is_too_long_is_refused_before_its_items_are_read(case, field):
    document = {"format": "kvcanary-case", "version": 1, "case": case | {field: [0] * 200_000}}
    with pytest.raises(ValueError, match=f"case.{field} must have at most .* items, got 200000"):
        _saved.parse(json.dumps(document).encode())


ENDLESS = """{"format": "kvcanary-case", "version": 1, "case": {"type": "PoolCase", "operations": [],
  "config": {"memory_size": 2097152, "recycle_interval": 1e999, "consumer_count": 1}}}"""


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (TEXT, "", "not valid JSON"),
        (TEXT, TEXT[:200], "not valid JSON: .* line"),
        (TEXT, "[]", "not a saved case"),
        (TEXT, "[" * 200_000, "nested too deeply"),
        (TEXT, " " * (17 << 20), "larger than 16 MiB"),
        ('"version": 1', '"version": 3', "version 3.*upgrade kvcanary"),
        ('"version": 1', '"version": true', "version must be an integer"),
        ('"where": 7', '"where": 7, "where": 8', "'where' appears twice"),
        ('"where": 7', '"were": 7', "case has no field 'were'"),
        ('"where": 7', '"where": NaN', "case.where must be an integer, got nan"),
        ('"kind": "flipped_bit",', "", "case lacks the field 'kind'"),
        ('"flipped_bit"', '"\\u001b[2J"', r"kind must be one of"),
        ('"FaultCase"', '"os.system"', "case.type is 'os.system', and must be one of .*FaultCase"),
        ('"type": "FaultCase",', "", "case.type is missing"),
        ('"BatchCase"', "[]", "case.batch.type is a list, and must be one of BatchCase$"),
        ('"property"', '"propery"', "unknown key 'propery'"),
        (TEXT, ENDLESS, "case.config.recycle_interval must be a number, got inf"),
        ('"planted faults"', '"plans"', "property must be null or one of"),
        ('"prefix_len": 5', '"prefix_len": "5"', r"case.batch.requests\[0\].prefix_len must be an integer"),
        ('"prefix_len": 5', '"prefix_len": 5000000000', "prefix_len must be less than or equal to 2097152"),
        ('"prefix_len": 5', f'"prefix_len": {"9" * 9000}', "not valid JSON"),
        ('"heads": 1,\n     "head_dim": 4', '"heads": 1024, "head_dim": 65536', "heads times head_dim"),
        ("   3,\n", "   2000000, 1,\n", "victim must have 2 items"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_are_quick_and_name_the_cause(old, new, cause, tmp_path, capsys):
    assert old in TEXT
    (path := tmp_path / "case.json").write_text(TEXT.replace(old, new))
    with pytest.raises(ValueError, match=f"^kv-canary: cannot read .*{cause}"):
        load_case(path)
    assert cli.main(["replay", str(path)]) == 2
    assert "\x1b" not in capsys.readouterr().err


def test_a_pool_too_large_to_build_is_refused():
    with pytest.raises(ValueError, match="the KV pool's bytes"):
        FaultCase("bad_row", BatchCase(()), KVLayout((LayerCase(head_dim=4096),)), (2_000_000, 0))


def test_an_invalid_batch_needs_room_for_the_requests_that_it_adds():
    with pytest.raises(ValueError, match="the number of requests times the longest"):
        InvalidBatch(BatchCase((RequestCase(2**21 - 2),) * 16), "rank", "input_ids")


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("case.json", "case must come from one of kvcanary's strategies, got str"),
        (PoolConfig(np.int64(1), 1.0, 1), ".*int64"),
        (PoolConfig(1, True, 1), "case.recycle_interval must be a number"),
        (BatchCase((RequestCase(),) * 9), "it is larger than"),
    ],
)
def test_what_would_not_load_is_not_saved(case, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(_saved, "MAX_FILE_BYTES", 1000)
    with pytest.raises(ValueError, match=f"^kv-canary: cannot save this case: {cause}"):
        save_case(case, tmp_path / "case.json")
    assert not list(tmp_path.iterdir())


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["BatchCase", "free"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "seed", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=settings.default.max_examples * 40)
@given(st.sampled_from(EVERY_TYPE + STEPS + [json.loads(_saved.dumps(*parsed(each))) for each in STEPS]), st.data())
def test_fuzzed_files_are_refused_or_read_as_a_valid_case(document, data):
    document = json.loads(json.dumps(document))
    spots = list(places(document))
    holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if data.draw(st.booleans()):
        holder[key] = data.draw(JSON)
    else:
        del holder[key]
    text = bytearray(json.dumps(document).encode())
    for place, byte in data.draw(st.lists(st.tuples(st.integers(0, len(text) - 1), st.integers(0, 255)), max_size=1)):
        text[place] = byte
    try:
        saved = _saved.parse(bytes(text))
    except ValueError:
        return
    assert _saved.parse(_saved.dumps(*saved).encode()) == saved

"""The mutants that score the fuzzer."""

import importlib
from pathlib import Path

import pytest

pytest.importorskip("cosmic_ray", reason="it comes with the extra [dev]")

KERNEL = """
@jit
def total(words, size, TILE):
    start, carry = 0, 0
    while start < size:
        carry = carry + tl.sum(tl.load(words + start.to(tl.int64), start < size))
        start += TILE
"""


def test_each_typical_mistake_is_made(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    mutants = importlib.import_module("mutants")
    monkeypatch.setattr(mutants, "KERNELS", tmp_path)
    (tmp_path / "total.py").write_text(KERNEL)
    drawn = mutants.sample(100, "a")
    assert {each.kind for each in drawn} == {"general", "narrowed", "off by one", "lost carry", "unmasked"}
    assert all(len(set(each.source().splitlines()) - set(KERNEL.splitlines())) == 1 for each in drawn)
    assert mutants.sample(4, "a") == drawn[:4] != mutants.sample(4, "b")

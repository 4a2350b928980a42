"""The mutants that score the fuzzer, and the script that runs them."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvcanary.strategies._selftest.properties import PROPERTIES

SCRIPTS = Path(__file__).parents[2] / "scripts"
KERNEL = """
@jit
def total(words, size, TILE):
    start, carry = 0, 0
    while start < size:
        carry = carry + tl.sum(tl.load(words + start.to(tl.int64), start < size))
        start += TILE
"""


@pytest.fixture
def mutants(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module("mutants")


@pytest.fixture
def kernel_file(mutants, monkeypatch, tmp_path):
    monkeypatch.setattr(mutants, "KERNELS", tmp_path)
    (path := tmp_path / "total.py").write_text(KERNEL)
    return path


def test_each_typical_mistake_is_made(mutants, kernel_file):
    def draw(count, seed):
        return mutants.draw(count, seed, [mutants.typical_mutants]).mutants

    drawn = draw(100, 1)
    assert {each.kind for each in drawn} == {"narrowed", "off by one", "lost carry", "unmasked"}
    assert all(len(set(each.source().splitlines()) - set(KERNEL.splitlines())) == 1 for each in drawn)
    assert draw(4, 1) == drawn[:4] != draw(4, 2)


def test_a_written_sample_follows_a_line_that_moves_and_refuses_one_that_has_gone(mutants, kernel_file, tmp_path):
    (sample := mutants.draw(1, 1, [mutants.typical_mutants])).write(tmp_path / "sample.json")
    assert mutants.Sample.read(tmp_path / "sample.json") == sample
    (mutant,) = sample.mutants
    changed = mutant.source()
    kernel_file.write_text("# moved\n" + KERNEL)
    assert mutant.source() == "# moved\n" + changed
    kernel_file.write_text("")
    with pytest.raises(ValueError, match=r"total\.py no longer has the line"):
        mutant.source()


def test_the_helpers_that_mistakes_are_aimed_at_exist_and_take_their_mask_where_it_is_said(mutants):
    source = "\n".join(path.read_text() for path in mutants.KERNELS.glob("*.py"))
    for name in (each for each in (*mutants.LOADS, *mutants.MASKED, *mutants.STORES) if not each.startswith("tl.")):
        parameters = re.findall(r"(\w+):", re.search(rf"def {name}\((.*?)\) ->", source, re.DOTALL)[1])
        assert name not in mutants.MASKED or parameters[mutants.MASKED[name]] == "mask", name


@pytest.mark.slow
def test_a_sample_runs_side_by_side(mutants, tmp_path):
    pytest.importorskip("triton", reason="Triton is not available on this platform")
    lines = (mutants.KERNELS / "primitives.py").read_text().splitlines()
    start = next(number for number, line in enumerate(lines) if line.startswith("def mix("))
    number, line = next((at, line) for at, line in enumerate(lines[start:], start + 1) if line.startswith("    return"))
    wrong = mutants.Mutant("general", "primitives.py", number, line, line.replace("return", "return 1 +"))
    mutants.Sample(1, [wrong]).write(sample := tmp_path / "sample.json")
    cases = str(2 * len(PROPERTIES))  # so that each of the two workers gets to every property
    command = [sys.executable, SCRIPTS / "mutate.py", "--sample", sample, "--jobs", "2", "--", "--cases", cases]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "With no mutant, the run is clean" in output
    assert "1 killed and 0 survived" in output

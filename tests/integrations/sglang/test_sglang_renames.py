"""Each of SGLang's private names that the adapter uses is renamed in a copy of SGLang, and an engine runs on that."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from commands import run_engine_command
from integrations.sglang.rig import very_slow

from kvcanary.integrations.sglang import needs

# With the checks that must be announced as off. The cache's own salt stands in for the last.
LOSSES = {
    "_profile_available_bytes": {needs.MEMORY},
    "_set_envs_and_config": {needs.METRICS, needs.RAY},
    "_release_page_ids": {
        needs.FREES,
        needs.HOST_TIER,
        needs.RECOMPUTE,
        needs.DRAFT_KV,
        needs.STORAGE,
        needs.HAND_OVERS,
    },
    "_slot_siblings": {needs.STATES},
    "_maybe_execute_deferred_mamba_cow_and_clear": {needs.STATES},
    "_mamba_host_only_checkpoint": {needs.MOVED_STATES},
    "_draft_model_runners": {needs.DRAFT_KV},
    "_prefetch_kvcache": {needs.STORAGE},
    "_handle_prefetch_result": {needs.STORAGE},
    "_match_prefix_and_lock": {needs.HAND_OVERS},
    "_pre_alloc": {needs.HAND_OVERS},
    "_commit_transfer_to_req": {needs.HAND_OVERS},
    "_verify_kv_checksums": {needs.HAND_OVERS},
    "_is_fake_transfer": {needs.HAND_OVERS},
    "_user_cache_salt": set(),
}

_PROGRAM = """
import json, sys
from integrations.sglang.rig import ON_GPU, running

if __name__ == "__main__":
    hybrid = {"max_mamba_cache_size": 24, "disable_overlap_schedule": True, "attention_backend": "torch_native"}
    model, options = ("lfm2", hybrid) if sys.argv[1] == "True" else ("llama", {"page_size": 16})
    with running(model, variables={} if ON_GPU else {"SGLANG_MAMBA_CONV_DTYPE": "float32"}, **options) as engine:
        engine.serve_a_mix(4, most_new=6)
        reasons, others = engine.strike("stray_write")
        assert (reasons, others) == ({"KV_CHANGED"}, set())
        gaps = engine.statuses()[0].not_covered
    print(json.dumps(gaps))
"""


def test_these_are_all_the_private_names():
    listed = " ".join(name for names in needs.RELEASE.needs.values() for name in names)
    assert set(re.findall(r"[.:](_[a-z]\w+)", listed)) == set(LOSSES)


def copy_with_a_new_name(name, folder):
    """Only the files that hold the name are copied. The others are links, so their bytecode still serves."""
    source = Path(find_spec("sglang").origin).parent
    subprocess.run(["cp", "--recursive", "--symbolic-link", source, folder], check=True)
    pattern = re.compile(rf"\b{name}\b")
    for path in (folder / "sglang" / "srt").rglob("*.py"):
        if name in (text := path.read_text()):
            path.unlink()
            path.write_text(pattern.sub(f"{name}_moved", text))


@pytest.mark.slow
@very_slow
@pytest.mark.parametrize("name", LOSSES)
def test_a_renamed_name_ends_only_the_checks_that_need_it(name, tmp_path):
    copy_with_a_new_name(name, tmp_path)
    (program := tmp_path / "program.py").write_text(_PROGRAM)
    paths = [str(tmp_path), str(Path(__file__).parents[2]), os.environ["PYTHONPATH"]]
    command = [sys.executable, program, str(needs.STATES in LOSSES[name])]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = run_engine_command(command, variables)
    assert result.returncode == 0, result.stdout + result.stderr
    gaps = json.loads(result.stdout.splitlines()[-1])
    assert {gap.partition(", since sglang")[0] for gap in gaps if name in gap} == LOSSES[name]

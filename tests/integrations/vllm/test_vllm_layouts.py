"""Bytes are read only where a token's are known to be one row of its page."""

from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from integrations.vllm import bugs
from integrations.vllm.rig import BLOCK, ON_GPU, running
from tiny_models import tiny_model


def layer_of(backend, cache_dtype="auto", dtype=torch.bfloat16, scales=("_k_scale", "_v_scale"), **changes):
    from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

    from kvcanary.integrations.vllm.release import read_attention_layer

    if isinstance(backend, str):  # most backends cannot be imported without their GPU
        module, _, name = f"vllm.v1.attention.backends.{backend}".rpartition(".")
        backend = type(name, (), {"__module__": module})
    shape = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 64, "dtype": dtype}
    spec = AttentionSpec(**shape, kv_quant_mode=get_kv_quant_mode(cache_dtype), **changes)
    scales = {name: torch.ones(()) for name in scales}
    module = SimpleNamespace(get_attn_backend=lambda: backend, kv_cache_dtype=cache_dtype, **scales)
    return read_attention_layer("layer", module, spec, torch.zeros(3, 2, BLOCK, 128, dtype=dtype))


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("rocm_attn.RocmAttentionBackend", {}),
        ("rocm_aiter_fa.AiterFlashAttentionBackend", {}),
        ("cpu_attn.CPUAttentionBackend", {}),
        ("mla.indexer.DeepseekV32IndexerBackend", {"dtype": torch.uint8}),
        ("flashinfer.FlashInferBackend", {"cache_dtype": "nvfp4", "num_head_slots": 4, "state_content_bytes": 36}),
        ("flash_attn.FlashAttentionBackend", {"num_head_slots": 2}),
    ],
)
def test_a_page_that_is_rearranged_is_not_read(backend, options):
    layer = layer_of(backend, **options)
    assert layer.views == ()
    assert backend.rpartition(".")[2] in layer.unknown_layout


def test_every_backend_that_is_trusted_exists():
    from pathlib import Path

    from kvcanary.integrations.vllm.release import _ROW_BACKENDS

    folder = Path(import_module("vllm.v1.attention.backends").__file__).parent
    assert [name for name in _ROW_BACKENDS if not (folder / f"{name.replace('.', '/')}.py").exists()] == []


def test_a_backend_that_vllm_derives_keeps_its_layout():
    from vllm.v1.attention.backend import subclass_attention_backend
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    assert layer_of(subclass_attention_backend("Chunked", TritonAttentionBackend, object)).views


def test_each_layer_has_its_own_type():
    """--kv-cache-dtype-skip-layers puts both of these in one group."""
    quantised = layer_of("flash_attn.FlashAttentionBackend", "fp8", torch.uint8)
    skipped = layer_of("flash_attn.FlashAttentionBackend")
    assert (quantised.views[0].dtype, len(quantised.scales)) == (torch.float8_e4m3fn, 2)
    assert (skipped.views[0].dtype, skipped.scales) == (torch.bfloat16, ())


@pytest.mark.parametrize("scales", [("_k_renamed", "_v_scale"), ("_k_scale", "_v_renamed")])
def test_a_scale_that_was_renamed_is_announced_and_the_bytes_are_still_read(scales):
    from kvcanary.integrations.vllm import needs

    with mock.patch("kvcanary.serving.optional_checks.missing_names", return_value={}):
        probe = needs.probe.__wrapped__()
    with mock.patch.object(needs, "probe", return_value=probe):
        layer = layer_of("flash_attn.FlashAttentionBackend", "fp8", torch.uint8, scales)
    assert (len(layer.views), layer.scales) == (1, ())
    assert [gap.partition(", since")[0] for gap in probe.gaps] == [needs.SCALES]


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the layout is imitated in the kernels that stand in on a CPU")
def test_an_unknown_layout_is_checked_by_whole_pages():
    import vllm_on_cpu
    from vllm.v1.attention.backends import triton_attn

    store, attend = vllm_on_cpu.store, vllm_on_cpu.attend

    def tokens_last(cache):
        """As on AMD, the tokens of a page lie side by side for each element."""
        return cache.unflatten(3, (-1, BLOCK)).transpose(1, 4).flatten(3)

    def shuffled_store(keys, values, key_cache, value_cache, slots):
        for cache in (key_cache, value_cache):
            cache.copy_(tokens_last(cache))
        store(keys, values, key_cache, value_cache, slots)
        for cache in (key_cache, value_cache):
            cache.copy_(tokens_last(cache))

    with (
        mock.patch.object(triton_attn.TritonAttentionBackend, "__module__", "elsewhere"),
        running(tiny_model("llama")) as engine,
        mock.patch.object(triton_attn, "triton_reshape_and_cache_flash", lambda *given: shuffled_store(*given[:5])),
        mock.patch.object(
            triton_attn, "unified_attention", lambda k, v, **rest: attend(k=tokens_last(k), v=tokens_last(v), **rest)
        ),
    ):
        (attached,) = engine.events("attached")
        assert any("2 layers of group 0, laid out by TritonAttentionBackend" in gap for gap in attached["not_covered"])
        with bugs.planted(engine.runner, bugs.foreign_row):
            engine.generate({"neighbour": engine.text(2 * BLOCK), "victim": engine.text(2 * BLOCK)}, 3)
        assert ("WRONG_PREFIX", "victim") in (found := engine.findings())
        assert "KV_CHANGED" not in dict(found)
        with bugs.planted(engine.runner, bugs.stray_write):
            engine.generate({"neighbour": engine.text(2 * BLOCK), "victim": engine.text(2 * BLOCK)}, 3)
        assert "KV_CHANGED" in dict(engine.findings())

"""Calls SGLang's kv_canary kernels, unmodified, as its default step does. See docs/performance.md for the install."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path

import torch
from shapes import Workbench


def installed() -> bool:
    return torch.cuda.is_available() and ("sglang" in sys.modules or importlib.util.find_spec("sglang") is not None)


def _module(name: str) -> types.ModuleType:
    """SGLang's package initialisers import the whole server, so stand empty packages over the real folders."""
    if "sglang" not in sys.modules:
        root = Path(importlib.util.find_spec("sglang").origin).parent.parent
        for package in ("sglang", "sglang.kernels.ops", "sglang.srt.utils"):
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [str(root.joinpath(*package.split(".")))]
        sys.modules["sglang.srt.utils.device"] = device = types.ModuleType("sglang.srt.utils.device")
        device.is_cuda = lambda: True
        device.get_cuda_version = lambda: tuple(map(int, torch.version.cuda.split(".")))
    return importlib.import_module(f"sglang.kernels.ops.kv_canary.{name}")


class Peer:
    """Plan, then verify and write on one buffer before the forward and on another after it."""

    def __init__(self, bench: Workbench) -> None:
        self._plan, self._verify, self._write = (_module(name) for name in ("plan.api", "verify", "write"))
        self._bench, device, consts = bench, bench.device, _module("consts")
        self._verify_plan = self._verify.VerifyPlan.allocate(verify_capacity=3 * bench.num_slots, device=device)
        self._write_plan = self._write.WritePlan.allocate(write_req_capacity=len(bench.slot_table), device=device)
        self._identity = torch.arange(bench.num_slots + 1, device=device)
        self._violations = torch.zeros(1, dtype=torch.int32, device=device)
        tags = self._verify.CanaryLaunchTag
        self._contexts = [
            self._verify.VerifyOrWriteContext(
                canary_buf=torch.zeros((bench.num_slots, 32), dtype=torch.uint8, device=device),
                kernel_kind=tag,
                violation_ring=torch.zeros((1024, consts.VIOLATION_FIELDS), dtype=torch.int64, device=device),
                violation_write_index=self._violations,
                slot_run_counter=torch.zeros(1, dtype=torch.int64, device=device),
                kernel_run_counter=torch.zeros(1, dtype=torch.int64, device=device),
                real_kv_sources=(),
                real_kv_hash_mode=consts.RealKvHashMode(0),
                enable_chain_position_assert=torch.ones(1, dtype=torch.int32, device=device),
            )
            for tag in (tags.HEAD_K_FULL, tags.TAIL_K_FULL)
        ]
        if len(bench.past["input_ids"]):
            self._run(bench.past)

    def step(self) -> None:
        self._run(self._bench.arguments)

    def violations(self) -> int:
        return int(self._violations)

    def _run(self, batch: dict) -> None:
        window = self._bench.shape.window
        self._plan.launch_canary_plan_kernels(
            verify_plan_out=self._verify_plan,
            write_plan_out=self._write_plan,
            req_pool_indices=batch["req_pool_indices"],
            prefix_lens=batch["prefix_lens"],
            extend_seq_lens=batch["extend_seq_lens"],
            req_to_token=self._bench.slot_table,
            swa_window_size=window or 0,
            full_to_swa_index_mapping=self._identity if window else None,
            verify_capacity=3 * self._bench.num_slots,
            req_to_verify_expected_tokens=None,
            req_to_verify_expected_tokens_valid_lens=None,
            kv_token_id_vs_position_offset=0,
        )
        for context in self._contexts:
            self._verify.launch_canary_verify_kernel(
                context=context, plan=self._verify_plan, check_verify_expected_token=False
            )
            self._write.launch_canary_write_kernel(
                context=context,
                plan=self._write_plan,
                input_ids=batch["input_ids"],
                positions=batch["positions"],
                out_cache_loc=batch["out_cache_loc"],
                enable_write_input_assert=False,
                expected_input_tokens=None,
                expected_input_positions=None,
            )

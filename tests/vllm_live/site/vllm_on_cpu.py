"""A platform with no GPU, on which vLLM still runs its GPU model runner and its Triton kernels, interpreted."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class Interpreted(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """PyPI's wheel has no CPU extension, and the KV write asks for a GPU's generation to choose its tile."""
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.cuda.get_device_capability = lambda device=None: (9, 0)

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Keep the kernels that a GPU runs."""

    @classmethod
    def check_and_update_config(cls, config):
        """The parent's would turn async scheduling off."""
        config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"

    @classmethod
    def get_attn_backend_cls(cls, selected, attn_selector_config, **kwargs):
        backends = AttentionBackendEnum
        return (backends.TRITON_MLA if attn_selector_config.use_mla else backends.TRITON_ATTN).get_path()

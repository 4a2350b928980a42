"""Import this before vLLM. With no GPU, vLLM would turn Triton off, ask which GPU it has, and pin memory."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    from vllm.utils import torch_utils

    torch_utils.PIN_MEMORY = False

"""Sets a process up for the harness. All of it must happen before torch starts CUDA or anything imports Triton."""

import json
import os
import subprocess
import sys

FINDINGS = "kvcanary-findings"  # the folder that failing cases are saved in

MAX_WORKERS = 1024

# A CUDA context takes about 620 MiB, and a worker's tensors the rest.
_WORKER_BYTES = 2 << 30

_PROBE = """
import json, torch

def free(index):
    try:
        return torch.cuda.mem_get_info(index)[0]
    except RuntimeError:  # too full for a context, or another process has it to itself
        return 0

print(json.dumps([free(index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]))
"""


def free_gpu_memory() -> list[int]:
    """The free bytes of each visible GPU. Asks a child process, so that this one holds no CUDA context."""
    if not any(os.path.exists(path) for path in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")):
        return []
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, check=False)
    return json.loads(probe.stdout.splitlines()[-1]) if probe.returncode == 0 else []


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def gpu_seats(free_bytes: list[int]) -> list[int]:
    """A GPU index for each worker that fits, dealt round the GPUs. If none fits, the emptiest GPU gets one."""
    seats = [free // _WORKER_BYTES for free in free_bytes]
    dealt = [gpu for turn in range(max(seats, default=0)) for gpu, count in enumerate(seats) if turn < count]
    if dealt or not free_bytes:
        return dealt
    return [free_bytes.index(max(free_bytes))]


def take_gpu(index: int) -> None:
    """Keep only the GPU that is number `index` among those visible now."""
    # ROCm reads both lists and prefers its own, and vLLM refuses two that differ. Both index ROCR_VISIBLE_DEVICES.
    names = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
    if os.path.exists("/dev/nvidiactl") or not os.environ.keys() & {names[0], "ROCR_VISIBLE_DEVICES"}:
        del names[0]
    visible = next(filter(None, map(os.environ.get, names)), None)
    os.environ.update(dict.fromkeys(names, visible.split(",")[index].strip() if visible else str(index)))


def use_one_thread() -> None:
    """Unless the user has chosen."""
    if os.environ.get("OMP_NUM_THREADS"):
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def interpret_kernels() -> None:
    """Run Triton's kernels in its interpreter, unless the user has chosen or it is too late."""
    if "triton" not in sys.modules:
        os.environ.setdefault("TRITON_INTERPRET", "1")


def cuda_context_lost() -> bool:
    """After an illegal access, every CUDA call in the process fails."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    try:
        torch.accelerator.synchronize()
    except RuntimeError as error:
        return any(text in str(error) for text in ("CUDA error", "HIP error"))
    return False

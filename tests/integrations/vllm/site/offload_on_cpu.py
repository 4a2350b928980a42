"""vLLM's CPU offloading for an engine with no GPU. Only the copies between the two tiers are this file's own."""

import ctypes

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class CopyingSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        return CopyingWorker()


class CopyingWorker(OffloadingWorker):
    def __init__(self):
        self._kept, self._finished = {}, []

    def _pieces(self, pointers, chunks):
        """The key, address and size of each tensor's share of each block."""
        places, chunks = zip(pointers.ptrs.tolist(), pointers.sizes.tolist(), strict=True), chunks.chunk_ids.tolist()
        for blocks, tensors in zip(pointers.group_block_counts, pointers.group_data_ref_counts, strict=True):
            own, chunks = chunks[:blocks], chunks[blocks:]
            yield from (((chunk, tensor), *next(places)) for tensor in range(tensors) for chunk in own)

    def submit_store(self, job_id, device_ptrs, dst_spec):
        for key, address, size in self._pieces(device_ptrs, dst_spec):
            self._kept[key] = ctypes.string_at(address, size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for key, address, size in self._pieces(device_ptrs, src_spec):
            ctypes.memmove(address, self._kept[key], size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass

    make_compute_wait = wait

"""GPU memory from the CUDA virtual memory API, which other processes can map."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from .. import validation
from ._descriptors import own_descriptor
from ._errors import TransportError
from ._region import Export, Region, Sharing, round_down


class _DriverError(TransportError):
    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


def create_gpu_region(memory_size: int, gpu: int, allow_posix: bool, resources: ExitStack) -> tuple[Region, Export]:
    driver = Driver(gpu, resources)
    with driver.current():
        try:
            allocation, export = driver.allocate(memory_size, "fabric", resources)
        except _DriverError as refusal:
            # A device may claim FABRIC support and still refuse it, so trying is the only test.
            if refusal.status == "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            if not allow_posix:
                raise TransportError(
                    f"kv-canary: GPU {gpu} cannot share memory by FABRIC handle ({refusal.status}), which needs an "
                    "IMEX channel; pass allow_posix_fallback=True to share it by file descriptor"
                ) from refusal
            allocation, export = driver.allocate(memory_size, "posix_fd", resources)
        address = driver.map(allocation, export.size, resources)
        return Region(_as_tensor(address, export.size, gpu), resources), export


def import_gpu_region(export: Export, gpu: int, resources: ExitStack) -> Region:
    driver = Driver(gpu, resources)
    key = export.key.fileno() if isinstance(export.key, io.FileIO) else export.key
    with driver.current():
        allocation = driver.call("cuMemImportFromShareableHandle", key, driver.handle_type(export.sharing))
        resources.callback(driver.undo, "cuMemRelease", allocation)
        address = driver.map(allocation, export.size, resources)
        # PyTorch would take the mapping for that GPU's, and copy it from there, where it is not accessible.
        if (holder := driver.holder(address)) != gpu:
            raise TransportError(
                f"kv-canary: the pool is on GPU {holder}, and cannot be mapped for GPU {gpu}; attach with "
                f"device='cuda:{holder}', and give read an `out` on any GPU"
            )
        return Region(_as_tensor(address, export.size, gpu), resources)


def _load_bindings() -> Any:
    if not torch.cuda.is_available() or torch.version.hip:
        raise TransportError("kv-canary: a CUDA pool needs an NVIDIA GPU, and PyTorch sees none; use HostMemoryPool")
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise TransportError(
            "kv-canary: a CUDA pool needs cuda-bindings, which the extra [transport] brings"
        ) from error
    return driver


def _as_tensor(address: int, size: int, gpu: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=torch.device("cuda", gpu))
    if memory.data_ptr() != address:
        raise TransportError(f"kv-canary: PyTorch copied the pool to GPU {gpu}; attach on the GPU that holds it")
    return memory


class Driver:
    """The driver's calls for one GPU. Each step registers its own undoing, so that any later one may fail."""

    def __init__(self, gpu: int, resources: ExitStack) -> None:
        self._api = _load_bindings()
        self._gpu = gpu
        self.call("cuInit", 0)
        count = self.call("cuDeviceGetCount")
        if gpu >= count:
            raise validation.error(f"there is no GPU {gpu}; this process sees {count}")
        device = self.call("cuDeviceGet", gpu)
        self._context = self.call("cuDevicePrimaryCtxRetain", device)
        resources.callback(self.call, "cuDevicePrimaryCtxRelease", device)

    def call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status != self._api.CUresult.CUDA_SUCCESS:
            raise _DriverError(f"kv-canary: {name} failed on GPU {self._gpu} with {status.name}", status.name)
        return results[0] if results else None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Use the context that PyTorch uses, whichever thread this is, and leave the thread as it was."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def undo(self, name: str, *arguments: Any) -> None:
        with self.current():
            self.call(name, *arguments)

    def handle_type(self, sharing: Sharing) -> Any:
        types = self._api.CUmemAllocationHandleType
        if sharing == "fabric":
            return types.CU_MEM_HANDLE_TYPE_FABRIC
        return types.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

    def allocate(self, memory_size: int, sharing: Sharing, resources: ExitStack) -> tuple[Any, Export]:
        """Create and export physical memory; or, on failure, keep none."""
        properties = self._api.CUmemAllocationProp()
        properties.type = self._api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self.handle_type(sharing)
        self._locate(properties.location)
        minimum = self._api.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size = round_down(memory_size, self.call("cuMemGetAllocationGranularity", properties, minimum))
        with ExitStack() as attempt:
            allocation = self.call("cuMemCreate", size, properties, 0)
            attempt.callback(self.undo, "cuMemRelease", allocation)
            shared = self.call("cuMemExportToShareableHandle", allocation, self.handle_type(sharing), 0)
            key = bytes(shared.data) if sharing == "fabric" else own_descriptor(int(shared), attempt)
            resources.push(attempt.pop_all())
        return allocation, Export(sharing, size, key)

    def map(self, allocation: Any, size: int, resources: ExitStack) -> int:
        address = self.call("cuMemAddressReserve", size, 0, 0, 0)
        resources.callback(self.undo, "cuMemAddressFree", address, size)
        self.call("cuMemMap", address, size, 0, allocation, 0)
        resources.callback(self.undo, "cuMemUnmap", address, size)
        access = self._api.CUmemAccessDesc()
        access.flags = self._api.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        self.call("cuMemSetAccess", address, size, [access], 1)
        # An interrupted call may have left its copy running, and unmapping need not wait for it.
        resources.callback(self.undo, "cuCtxSynchronize")
        return int(address)

    def holder(self, address: int) -> int:
        """The GPU that the memory at `address` belongs to."""
        ordinal = self._api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self.call("cuPointerGetAttribute", ordinal, address))

    def _locate(self, location: Any) -> None:
        location.type = self._api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._gpu

"""A stand-in for the CUDA driver's virtual memory calls, backed by host memory.

It takes cuda-bindings' real structs and enums, and holds the caller to the API's documented rules. So it tests the
order of calls, the fallback and the clean-up. It says nothing about a GPU's behaviour: the tests marked `gpu` do.
"""

import ctypes
import itertools
import os

import pytest
import torch

from kvcanary.transport import _vmm

GRANULE = 2 << 20


class FakeDriver:
    def __init__(self, monkeypatch):
        self.real = pytest.importorskip("cuda.bindings.driver", reason="needs cuda-bindings' types")
        self.fabric_allowed = False
        self.fail_at = None  # the index of a call that is to run out of memory
        self.holder = 0  # the GPU that all memory belongs to
        self.calls = []
        self.retained = self.pushed = 0
        self.allocations, self.reserved, self.mapped, self.accessible = {}, {}, {}, set()
        self._ids = itertools.count(1)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(_vmm, "_load_bindings", lambda: self)
        monkeypatch.setattr(_vmm, "_as_tensor", self._as_tensor)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(self.real, name)

        def call(*arguments):
            assert hasattr(self.real, name)
            assert self.pushed or not name.startswith("cuMem"), f"{name} needs a current context"
            self.calls.append(name)
            if self.fail_at == len(self.calls) - 1:
                return self.real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            result = getattr(type(self), f"_{name}")(self, *arguments)
            if isinstance(result, self.real.CUresult):
                return result, None
            return (self.real.CUresult.CUDA_SUCCESS, *(() if result is None else (result,)))

        return call

    def holds_nothing(self):
        return not (self.retained or self.pushed or self.allocations or self.reserved or self.mapped)

    def _is_fabric(self, handle_type):
        return handle_type == self.real.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC

    def _new_allocation(self, descriptor, handle_type):
        number = next(self._ids)
        self.allocations[number] = descriptor, handle_type
        return self.real.CUmemGenericAllocationHandle(number)

    def _as_tensor(self, address, size, gpu):
        assert address in self.accessible
        return self.mapped[address][:size]

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGetCount(self):
        return 64

    def _cuDeviceGet(self, ordinal):
        return self.real.CUdevice(ordinal)

    def _cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return self.real.CUcontext(1)

    def _cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def _cuCtxPushCurrent(self, context):
        assert self.retained
        self.pushed += 1

    def _cuCtxPopCurrent(self):
        self.pushed -= 1
        return self.real.CUcontext(1)

    def _cuCtxSynchronize(self):
        assert self.pushed

    def _cuPointerGetAttribute(self, attribute, address):
        assert attribute == self.real.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        assert address in self.mapped
        return self.holder

    def _cuMemGetAllocationGranularity(self, properties, option):
        return GRANULE

    def _cuMemCreate(self, size, properties, flags):
        assert size % GRANULE == 0
        assert properties.type == self.real.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert properties.location.type == self.real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        if self._is_fabric(properties.requestedHandleTypes) and not self.fabric_allowed:
            return self.real.CUresult.CUDA_ERROR_NOT_PERMITTED
        descriptor = os.memfd_create("fake-gpu")
        os.ftruncate(descriptor, size)
        return self._new_allocation(descriptor, properties.requestedHandleTypes)

    def _cuMemExportToShareableHandle(self, allocation, handle_type, flags):
        descriptor, requested = self.allocations[int(allocation)]
        assert handle_type == requested
        if not self._is_fabric(handle_type):
            return os.dup(descriptor)
        handle = self.real.CUmemFabricHandle()
        ctypes.memmove(handle.getPtr(), descriptor.to_bytes(64, "big"), 64)  # starts with zeros, as real ones may
        return handle

    def _cuMemImportFromShareableHandle(self, key, handle_type):
        if self._is_fabric(handle_type):
            assert len(key) == 64
            key = int.from_bytes(key, "big")
        return self._new_allocation(os.dup(key), handle_type)

    def _cuMemRelease(self, allocation):
        os.close(self.allocations.pop(int(allocation))[0])

    def _cuMemAddressReserve(self, size, alignment, hint, flags):
        address = next(self._ids) << 40
        self.reserved[address] = size
        return self.real.CUdeviceptr(address)

    def _cuMemAddressFree(self, address, size):
        assert int(address) not in self.mapped
        assert self.reserved.pop(int(address)) == size

    def _cuMemMap(self, address, size, offset, allocation, flags):
        descriptor = self.allocations[int(allocation)][0]
        assert self.reserved[int(address)] == size == os.fstat(descriptor).st_size
        self.mapped[int(address)] = torch.from_file(f"/proc/self/fd/{descriptor}", True, size, dtype=torch.uint8)

    def _cuMemUnmap(self, address, size):
        assert len(self.mapped.pop(int(address))) == size

    def _cuMemSetAccess(self, address, size, descriptions, count):
        assert len(self.mapped[int(address)]) == size
        assert len(descriptions) == count
        assert descriptions[0].flags == self.real.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.accessible.add(int(address))

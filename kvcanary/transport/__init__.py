"""Hand tensors, and KV with its canary records, to other processes through a bounded pool of shared memory."""

from .consumer import PoolConsumer
from .errors import PoolFullError, ProducerGoneError, StaleHandleError, TransportError
from .handle import Handle
from .kv import receive_kv, send_kv
from .pool import CudaVmmMemoryPool, HostMemoryPool, MemoryPool, PoolStats

__all__ = [
    "CudaVmmMemoryPool",
    "Handle",
    "HostMemoryPool",
    "MemoryPool",
    "PoolConsumer",
    "PoolFullError",
    "PoolStats",
    "ProducerGoneError",
    "StaleHandleError",
    "TransportError",
    "receive_kv",
    "send_kv",
]

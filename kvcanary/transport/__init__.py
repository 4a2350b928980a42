"""Hand tensors, and KV with its canary records, to other processes through a bounded pool of shared memory."""

from ._arguments import MAX_CONSUMERS, MAX_POOL_BYTES
from ._consumer import PoolConsumer
from ._errors import PoolFullError, ProducerGoneError, StaleHandleError, TransportError
from ._handle import Handle
from ._kv import receive_kv, send_kv
from ._layout import ALIGNMENT
from ._pool import CudaVmmMemoryPool, HostMemoryPool, MemoryPool, PoolStats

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

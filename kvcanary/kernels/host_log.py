"""The violation log. It lies in pinned host memory that kernels write directly, so polling is one read of a flag."""

import functools
import weakref

import numpy as np
import torch

from ..backend import News
from ..violations import Violation, decode
from . import const

_DEPTH = const.LOG_FIRST.value + const.LOG_LATEST.value
_TICKET = const.LOG_FIELDS.value
_FLAG, _OVERFLOWS, _HEARTBEAT = const.MAIL_FLAG.value, const.MAIL_OVERFLOWS.value, const.MAIL_HEARTBEAT.value
# Each request of a batch has a bucket to itself, up to this many; beyond, they share.
_MAX_BUCKETS = 4096

# The memory of logs whose canary is gone, by device. Kernels may still be writing to it, and a finaliser cannot wait
# for them: it may run in the middle of a graph capture. The next log made for that device waits and lets it go.
_retired: dict[torch.device, list[torch.Tensor]] = {}


class HostLog:
    def __init__(self, req_capacity: int, device: torch.device) -> None:
        self.buckets = min(max(req_capacity + 1, const.WRITER_GROUPS.value), _MAX_BUCKETS)
        mailbox_words = const.MAIL_READ.value + self.buckets
        on_gpu = device.type == "cuda"
        size = mailbox_words + self.buckets * _DEPTH * const.LOG_WORDS.value
        memory = torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        if on_gpu:
            retired = _retired.setdefault(device, [])
            finished = len(retired)
            torch.cuda.synchronize(device)
            del retired[:finished]
            weakref.finalize(self, retired.append, memory)
        self.mailbox_address = memory.data_ptr()
        self.rows_address = memory[mailbox_words:].data_ptr()
        self._memory = memory.numpy()
        self._mailbox = self._memory[:mailbox_words].data
        self.is_flagged = functools.partial(self._mailbox.__getitem__, _FLAG)
        self._read = self._memory[const.MAIL_READ.value : mailbox_words]
        self._rows = self._memory[mailbox_words:].reshape(self.buckets * _DEPTH, -1)
        self._taken = np.zeros(len(self._rows), dtype=np.int64)  # the ticket last read from each row

    def news(self) -> News:
        mailbox = self._mailbox
        return News(self._take() if mailbox[_FLAG] else (), mailbox[_OVERFLOWS], mailbox[_HEARTBEAT])

    def clear(self) -> None:
        """The device must be idle."""
        self._memory[:] = 0
        self._taken[:] = 0

    def _take(self) -> list[Violation]:
        # A row that is not whole yet is followed by the flag, so lowering the flag first loses nothing.
        self._mailbox[_FLAG] = 0
        places = np.flatnonzero(self._rows[:, _TICKET] != self._taken)
        rows = self._rows[places]
        checksum = np.zeros(len(rows), dtype=np.uint64)
        for column in rows[:, : _TICKET + 1].T:
            checksum = checksum * np.uint64(const.GOLDEN.value) + column.astype(np.uint64)
        whole = checksum == rows[:, _TICKET + 1].astype(np.uint64)
        places, rows = places[whole], rows[whole]
        self._taken[places] = rows[:, _TICKET]
        np.maximum.at(self._read, places // _DEPTH, rows[:, _TICKET])
        return [decode(row) for row in rows[:, :_TICKET].tolist()]

"""Tensors that must never change. Each piece of one has a fingerprint, and a step checks a run of pieces."""

import numpy as np
import torch
import triton.language as tl

from ..backend import allocate_words
from ..kv_view import KVView
from . import const
from .arguments import I32, I64, ConstantArgs, PoolArgs
from .findings import add_to_tally
from .kv_table import TensorAddresses, cut_row
from .launch import Kernel
from .primitives import mix
from .workspace import rotation


class ConstantTable(TensorAddresses):
    def __init__(self, constants: tuple[KVView, ...], device: torch.device, before: "ConstantTable | None") -> None:
        """It keeps the fingerprints of the table `before`, whose tensors have moved."""
        super().__init__(constants)
        rows: list[tuple[int, ...]] = []
        starts: dict[bytes, int] = {}
        for number, view in enumerate(constants):
            if not view.row_bytes:
                continue
            for offset, _, pattern in cut_row(view):
                if pattern not in starts:
                    starts[pattern] = sum(map(len, starts)) // 8
                rows.append((view.tensor.data_ptr() + offset, starts[pattern], len(pattern) // 8, number))
        offsets = np.frombuffer(b"".join(starts), dtype=np.int64)
        self._tables = [torch.tensor(table, dtype=torch.int64, device=device) for table in (rows, offsets)]
        self._fingerprints: torch.Tensor = before._fingerprints if before else allocate_words((len(rows),), device)
        pieces, offset_table = (table.data_ptr() for table in self._tables)
        self.args = ConstantArgs(pieces, len(rows), offset_table, self._fingerprints.data_ptr())


@Kernel
def constants_kernel(pool: PoolArgs, constants: ConstantArgs, due: I64, remember: I32, PIECES: tl.constexpr) -> None:
    """Take the fingerprints of this step's run of `due` pieces; keep them, or check them against those kept."""
    index = tl.program_id(0).to(tl.int64) * PIECES + tl.arange(0, PIECES)
    piece = (rotation(tl.load(pool.counters + const.STEPS), constants.num_pieces) + index) % constants.num_pieces
    row, byte = constants.pieces + piece * const.PIECE_FIELDS, tl.arange(0, const.PIECE_BYTES)[None, :]
    present = (index < due)[:, None] & (byte < tl.load(row + const.PIECE_SIZE)[:, None])
    offsets = tl.load(constants.offsets + tl.load(row + const.PIECE_OFFSETS)[:, None] + byte, present, other=0)
    addresses = (tl.load(row + const.PIECE_ADDRESS)[:, None] + offsets).to(tl.pointer_type(tl.uint8))
    fresh = tl.sum(tl.load(addresses, present, other=0).to(tl.int64) * (mix(byte) | 1), 1)
    if remember != 0:
        tl.store(constants.fingerprints + piece, fresh, index < due)
    else:
        changed = (index < due) & (fresh != tl.load(constants.fingerprints + piece))
        tally = pool.tallies + const.KIND_CONSTANT * const.WRITER_GROUPS * const.TALLY_WORDS + tl.zeros_like(piece)
        add_to_tally(tally, 1, changed, piece, tl.load(row + const.PIECE_OWNER))

"""A receipt as bytes, and the note that goes with a hand-over. docs/formats.md describes both."""

import base64
import hashlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

VERSION = 1
UNKNOWN = bytes(8)  # in place of a digest of weights

_WRITER = struct.Struct("<I8s8s")
_SOURCE = struct.Struct("<qq")
_NOTE = struct.Struct("<B8sq?I")
_MOST_NOTE_PARTS, _MOST_NOTE_CHARACTERS, _MOST_HEADS = 4096, 1 << 24, 4096


class Writer(NamedTuple):
    """What a receipt says of the worker that issued it."""

    first_head: int
    model: bytes
    weights: bytes

    def pack(self) -> bytes:
        return _WRITER.pack(*self)


class Receipt(NamedTuple):
    writer: Writer
    heads: np.ndarray  # a fingerprint for each

    @classmethod
    def unpack(cls, data: bytes, record: np.dtype) -> "Receipt | None":
        """None, if it is not one."""
        if len(data) <= _WRITER.size or (len(data) - _WRITER.size) % record.itemsize:
            return None
        return cls(Writer(*_WRITER.unpack_from(data)), np.frombuffer(data, record, offset=_WRITER.size))


class RunSource(NamedTuple):
    """Whose run it is. Receipts are filed under this, and this is filed under the run's fingerprint."""

    chain: int
    owner: int

    def pack(self) -> bytes:
        return _SOURCE.pack(*self)

    @classmethod
    def unpack(cls, data: bytes) -> "RunSource | None":
        return cls(*_SOURCE.unpack(data)) if len(data) == _SOURCE.size else None


def key_of_source(form: bytes, source: RunSource) -> bytes:
    return hashlib.blake2b(form + source.pack(), digest_size=16).digest()


def key_of_fingerprint(form: bytes, whole: int) -> bytes:
    return hashlib.blake2b(form + whole.to_bytes(8, "little", signed=True), digest_size=16).digest()


def note_record(heads: int) -> np.dtype:
    return np.dtype([("end", "<i4"), ("chain", "<i8"), ("whole", "<i8", (heads,))])


class NotePart(NamedTuple):
    """What one rank sends of one layer group. A hand-over is an exact copy, so it needs only whole fingerprints."""

    form: bytes
    owner: int
    has_media: bool
    writer: Writer
    runs: np.ndarray  # of `note_record`

    def pack(self) -> str:
        head = _NOTE.pack(VERSION, self.form, self.owner, self.has_media, self.runs["whole"].shape[1])
        return base64.b64encode(head + self.writer.pack() + self.runs.tobytes()).decode()


def read_note(note: object) -> Iterator[NotePart]:
    """The parts that can be read."""
    for text in note[:_MOST_NOTE_PARTS] if isinstance(note, list | tuple) else ():
        if not isinstance(text, str) or len(text) > _MOST_NOTE_CHARACTERS:
            continue
        try:
            data = base64.b64decode(text, validate=True)
            version, form, owner, has_media, heads = _NOTE.unpack_from(data)
            if version != VERSION or not 0 < heads <= _MOST_HEADS:
                continue
            writer = Writer(*_WRITER.unpack_from(data, _NOTE.size))
            runs = np.frombuffer(data, note_record(heads), offset=_NOTE.size + _WRITER.size)
        except (ValueError, struct.error):
            continue
        yield NotePart(form, owner, has_media, writer, runs)

"""What a request's own tokens say its chain must be."""

import hashlib
import marshal
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import TypeAlias

import numpy as np
import torch

from . import validation
from .records import FORMAT_VERSION, RECORD_WORDS, SAMPLED, TOKEN_MASK, VERSION_SHIFT, State, blank_head
from .splitmix import WORD_MASK, mix_in_place, mix_int, signed

Salt: TypeAlias = "int | str | bytes | tuple[Salt, ...] | None"

# Below this many tokens, Python integers beat a dozen array operations.
_VECTOR_THRESHOLD = 16
_MARSHALLED = np.dtype([("kind", "u1"), ("token", "<u4")])
# Kept so that a violation can name a missing salt as its cause. The salts themselves may be secret, and are not kept.
_recent_anchors: deque[int] = deque(maxlen=4096)


def _encode(salt: Salt) -> bytes:
    if salt is None:
        tag, body = b"n", b""
    elif isinstance(salt, str):
        tag, body = b"s", salt.encode("utf-8", "surrogatepass")
    elif isinstance(salt, bytes):
        tag, body = b"b", salt
    elif isinstance(salt, tuple):
        tag, body = b"t", b"".join(map(_encode, salt))
    elif isinstance(salt, Integral) and not isinstance(salt, bool):
        tag, body = b"i", f"{int(salt):x}".encode()
    else:
        raise validation.error(f"salt must be an int, str, bytes, None or a tuple of those, got {salt!r}")
    return tag + len(body).to_bytes(8, "little") + body


def anchor(salt: Salt) -> int:
    """The chain before the first token."""
    chain = int.from_bytes(hashlib.blake2b(_encode(salt), digest_size=8).digest(), "little", signed=True)
    if salt is not None:
        _recent_anchors.append(chain)
    return chain


def differ_by_a_salt(salted: int, unsalted: int) -> bool:
    """Whether two digests are of the same tokens: the first with a salt that was used lately, the second with none."""
    return signed(salted - unsalted + anchor(None)) in _recent_anchors


def _token_array(tokens: Iterable[int]) -> np.ndarray:
    """Modulo 2^32, as uint64."""
    if hasattr(tokens, "shape") and hasattr(tokens, "tolist"):  # a tensor or an array
        if len(tokens.shape) != 1:
            raise validation.error(f"tokens must be 1-D, got shape {tuple(tokens.shape)}")
        if isinstance(tokens, torch.Tensor) and tokens.dtype in validation.INDEX_DTYPES:
            tokens = tokens.numpy(force=True)
        if not (isinstance(tokens, np.ndarray) and tokens.dtype.kind in "iu"):
            tokens = tokens.tolist()
    elif isinstance(tokens, array) and tokens.typecode in "bBhHiIlLqQ":
        tokens = np.asarray(tokens)
    elif isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise validation.error(f"tokens must be a sequence of integers, got {type(tokens).__name__}")
    if not isinstance(tokens, np.ndarray):
        values = tokens if type(tokens) is list else list(tokens)
        # Looking at each token in Python would take most of the time. marshal writes a list as 5 bytes and then each
        # plain 32-bit integer as "i" and 4 bytes, so where it did just that, they are all plain integers.
        with suppress(ValueError):
            packed = marshal.dumps(values, 2)[5:]
            if packed[::5] == b"i" * len(values):
                return np.frombuffer(packed, _MARSHALLED)["token"].astype(np.uint64)
        tokens = np.array([validation.integer("each token", token) & TOKEN_MASK for token in values], dtype=np.uint64)
    return tokens.astype(np.uint32).astype(np.uint64)


def _links(positions: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Each token's link in the chain."""
    contents = positions << 32
    contents |= tokens
    return mix_in_place(contents)


class PrefixTracker:
    """A request's prefix digest, kept up to date in O(1) a token.

    Args:
        salt: All else that the request's KV depends on, as for `prefix_digest`.
    """

    __slots__ = ("_chains",)

    def __init__(self, salt: Salt = None) -> None:
        self._chains = array("Q", [anchor(salt) & WORD_MASK])

    def __copy__(self) -> "PrefixTracker":
        """For a fork: the copy goes its own way."""
        fork = PrefixTracker()
        fork._chains = self._chains[:]
        return fork

    def __len__(self) -> int:
        return len(self._chains) - 1

    @property
    def digest(self) -> int:
        """The digest of all the tokens so far."""
        return signed(self._chains[-1]) or 1

    def digest_at(self, length: int) -> int:
        """The digest of the first `length` tokens."""
        return signed(self._chains[self._checked(length)]) or 1

    def append(self, token: int) -> None:
        """Add the id of one `token`."""
        chains = self._chains
        content = (len(chains) - 1) << 32 | validation.integer("token", token) & TOKEN_MASK
        chains.append((chains[-1] + mix_int(content)) & WORD_MASK)

    def extend(self, tokens: Iterable[int]) -> None:
        """Add `tokens`: a sequence of ids, or a 1-D tensor or array."""
        if type(tokens) is list and len(tokens) < _VECTOR_THRESHOLD and all(type(token) is int for token in tokens):
            for token in tokens:
                self.append(token)
        elif len(values := _token_array(tokens)):
            links = _links(np.arange(len(self), len(self) + len(values), dtype=np.uint64), values)
            links[:1] += self._chains[-1]
            self._chains.frombytes(links.cumsum(out=links).data.cast("B"))

    @staticmethod
    def append_each(trackers: Sequence["PrefixTracker"], tokens: Iterable[int]) -> torch.Tensor:
        """Add one of `tokens` to each of `trackers`, all different, and return their digests, at one go."""
        values, chains = _token_array(tokens), [tracker._chains for tracker in trackers]
        if len(values) != len(chains):
            raise validation.error(f"tokens length must be {len(chains)}, got {len(values)}")
        digests = _links(np.fromiter(map(len, chains), np.uint64, len(chains)) - 1, values)
        digests += np.fromiter([each[-1] for each in chains], np.uint64, len(chains))
        deque(map(array.append, chains, digests.tolist()), maxlen=0)  # runs the appends with no loop in Python
        return torch.from_numpy(np.maximum(digests, 1).view(np.int64))

    def truncate(self, length: int) -> None:
        """Roll back to the first `length` tokens."""
        del self._chains[self._checked(length) + 1 :]

    def _checked(self, length: int) -> int:
        return validation.non_negative("length", length, maximum=len(self._chains) - 1)


def prefix_digest(tokens: Iterable[int], salt: Salt = None) -> int:
    """The chain after `tokens`: signed 64-bit, never 0, and the same in every process.

    Compute it from the request's own token list, never from the engine's cache key. The salt is everything else that
    the KV depends on: adapter, tenant, weights, layer group.
    """
    chain = anchor(salt)
    if len(values := _token_array(tokens)):
        chain += int(_links(np.arange(len(values), dtype=np.uint64), values).sum())
    return signed(chain & WORD_MASK) or 1


def records_of(tokens: Iterable[int], salt: Salt) -> torch.Tensor:
    """The saved records of a request's positions, with no fingerprint and no writer."""
    values = _token_array(tokens)
    positions, saved = np.arange(len(values), dtype=np.uint64), np.zeros((len(values), RECORD_WORDS), dtype=np.uint64)
    saved[:, 0] = positions << 32 | values | blank_head(State.LIVE)
    saved[:, 1] = _links(positions, values).cumsum() + (anchor(salt) & WORD_MASK)
    saved[:, 3] = FORMAT_VERSION << VERSION_SHIFT
    return torch.from_numpy(saved.view(np.int64))


def record_of_state(tokens: Iterable[int], salt: Salt) -> torch.Tensor:
    """The same for a recurrent state that has seen `tokens`."""
    saved = records_of(tokens, salt)[-1:].clone()
    saved[:, 3] |= SAMPLED
    return saved

"""What a request's own tokens say its chain must be."""

import hashlib
from array import array
from collections.abc import Iterable
from numbers import Integral
from typing import TypeAlias

import torch

from . import validation
from .records import GOLDEN, MIX_FIRST, MIX_SECOND, TOKEN_MASK, mix, signed

Salt: TypeAlias = "int | str | bytes | tuple[Salt, ...] | None"

_MASK = (1 << 64) - 1
# Below this many tokens, Python integers beat a dozen tensor operations.
_VECTOR_THRESHOLD = 64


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
    return int.from_bytes(hashlib.blake2b(_encode(salt), digest_size=8).digest(), "little", signed=True)


def _token_list(tokens: Iterable[int]) -> list[int]:
    if hasattr(tokens, "shape") and hasattr(tokens, "tolist"):  # a tensor or an array
        if len(tokens.shape) != 1:
            raise validation.error(f"tokens must be 1-D, got shape {tuple(tokens.shape)}")
        tokens = tokens.tolist()
    elif isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise validation.error(f"tokens must be a sequence of integers, got {type(tokens).__name__}")
    return [(token if type(token) is int else validation.integer("each token", token)) & TOKEN_MASK for token in tokens]


class PrefixTracker:
    """A request's prefix digest, kept up to date in O(1) a token.

    Args:
        salt: All else that the request's KV depends on, as for `prefix_digest`.
    """

    __slots__ = ("_chains",)

    def __init__(self, salt: Salt = None) -> None:
        self._chains = array("Q", [anchor(salt) & _MASK])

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
        x = (((len(chains) - 1) << 32 | validation.integer("token", token) & TOKEN_MASK) + GOLDEN) & _MASK
        x = (x ^ x >> 30) * MIX_FIRST & _MASK
        x = (x ^ x >> 27) * MIX_SECOND & _MASK
        chains.append((chains[-1] + (x ^ x >> 31)) & _MASK)

    def extend(self, tokens: Iterable[int]) -> None:
        """Add `tokens`: a sequence of ids, or a 1-D tensor or array."""
        values = _token_list(tokens)
        if len(values) < _VECTOR_THRESHOLD:
            for token in values:
                self.append(token)
            return
        positions = torch.arange(len(self), len(self) + len(values), device="cpu")
        links = mix(positions << 32 | torch.frombuffer(array("q", values), dtype=torch.int64))
        chains = bytearray(links.nbytes)
        torch.add(links.cumsum(0), signed(self._chains[-1]), out=torch.frombuffer(chains, dtype=torch.int64))
        self._chains.frombytes(chains)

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
    tracker = PrefixTracker(salt)
    tracker.extend(tokens)
    return tracker.digest

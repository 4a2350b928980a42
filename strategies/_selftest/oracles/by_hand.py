"""The third oracle: a few records worked out with Python integers, sharing no code or constant with the backends."""

import hashlib

import torch

from kvcanary import Canary, KVView

from ..._forward.stage import Stage
from .differential import Finding

_MODULUS = 2**64


def splitmix64(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) % _MODULUS
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % _MODULUS
    value = (value ^ value >> 27) * 0x94D049BB133111EB % _MODULUS
    return value ^ value >> 31


def chain(tokens: list[int], salt: int | None) -> int:
    digits = b"" if salt is None else format(salt, "x").encode()
    tagged = (b"n" if salt is None else b"i") + len(digits).to_bytes(8, "little") + digits
    start = int.from_bytes(hashlib.blake2b(tagged, digest_size=8).digest(), "little")
    return (
        start + sum(splitmix64(position * 2**32 + token % 2**32) for position, token in enumerate(tokens))
    ) % _MODULUS


def run_start(step: int, total: int) -> int:
    """The first of `total` entries that a step checks under a budget."""
    return total * (step * 0x9E3779B97F4A7C15 % _MODULUS // 2**33) // 2**31


def fingerprint(kv: list[KVView], slot: int) -> int:
    total = 0x9E3779B97F4A7C15
    for number, view in enumerate(kv):
        row = view.read(torch.tensor([slot], device=view.tensor.device))
        data = bytes(row.view(-1).view(torch.uint8).tolist())
        for word in range(-(-len(data) // 4)):
            key = (splitmix64((number + 1) * 2**32 + word // 512) % 2**32 | 1) * (splitmix64(word % 512) | 1)
            total += key * int.from_bytes(data[4 * word : 4 * word + 4], "little")
    return total % _MODULUS


def check_by_hand(stage: Stage, canary: Canary) -> None:
    """After a healthy step, check the record of the last new token of the first few requests."""
    for index, laid in list(stage.tensors._sequences.items())[:4]:
        request = stage.case.requests[index]
        path, node = [], request.extend_len - 1
        while node >= 0:
            path.append(int(laid.tokens[laid.prefix_len + node]))
            node = request.parents[node] if request.parents else node - 1
        if not path:
            continue
        tokens, slot = laid.tokens[: laid.prefix_len].tolist() + path[::-1], int(laid.slots[-1])
        head = 2**62 + (len(tokens) - 1) * 2**32 + tokens[-1]
        expected = [head, chain(tokens, laid.salt), fingerprint(stage.kv, slot) if stage.kv else 0]
        if stage.case.sliding_window == 1 and laid.prefix_len and not laid.digest:
            # With no digest and no prefix in the window, nothing says where the chain stood.
            expected[1] = (expected[1] - chain(tokens[: laid.prefix_len], None)) % _MODULUS
        found = [word % _MODULUS for word in (*canary._pool.hot[slot].tolist(), int(canary._pool.cold[slot, 0]))]
        if found != expected:
            message = f"slot {slot} should hold (head, chain, fingerprint) {expected}, and holds {found}"
            raise Finding(message, frozenset([slot]))

"""The third oracle: a few records worked out with Python integers, sharing no code or constant with the backends."""

import hashlib

import torch

from kvcanary import Canary, KVView
from kvcanary.records import WHOLE_ROW_BYTES

from ..._forward.built_step import BuiltStep
from .differential import Discrepancy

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


def check_by_hand(step: BuiltStep, canary: Canary) -> None:
    """After a healthy step, check the record of the last new token of the first few requests."""
    case, kv = step.case, step.pool.views
    if case.origin.position:  # Its prefixes begin with a billion tokens that nobody has.
        return
    is_sampled = case.form.kind == "states" and any(view.row_bytes > WHOLE_ROW_BYTES for view in kv)
    for index, placed in list(step.tensors._sequences.items())[:4]:
        parents, prefix = step.healthy.requests[index].parents, placed.tokens[: placed.prefix_len].tolist()
        path, node = [], placed.extend_len - 1
        while node >= 0:
            path.append(int(placed.tokens[placed.prefix_len + node]))
            node = parents[node] if parents else node - 1
        if not path:
            continue
        tokens, slot = prefix + path[::-1], int(placed.slots[-1])
        expected = {"head": 2**62 + (len(tokens) - 1) * 2**32 + tokens[-1], "chain": chain(tokens, placed.salt)}
        if prefix and not placed.digest and not placed.runs[-1]:
            # With no digest, and with the end of the prefix unread, nothing says where the chain stood.
            expected["chain"] = (expected["chain"] - chain(prefix, None)) % _MODULUS
        if not (is_sampled or case.opaque.layers):
            expected["fingerprint"] = fingerprint(kv, slot) if kv and case.calls != "early" else 0
        words = (*canary._pool.hot[slot].tolist(), int(canary._pool.cold[slot, 0]))
        found = {name: word % _MODULUS for name, word in zip(expected, words, strict=False)}
        if found != expected:
            raise Discrepancy(f"slot {slot} should hold {expected}, and holds {found}", frozenset([slot]))

"""A pool of four requests with a row of slots each, for tests that spell their cases out."""

import torch

from kvcanary import Batch, Canary, CanaryLaunchCapacities, prefix_digest


def capacities(verify=1 << 20, requests=8, entries=4096):
    return CanaryLaunchCapacities(
        per_forward_verify_capacity=verify,
        per_forward_write_req_capacity=requests,
        per_forward_write_entry_capacity=entries,
    )


def tokens_of(row, length):
    return [100 * row + position for position in range(length)]


class Toy:
    """Row r owns slots r * width to (r + 1) * width - 1."""

    def __init__(self, device, backend, width=8, layers=0, verify=1 << 20, mode="log", **options):
        self.device = device
        self.table = torch.arange(4 * width, dtype=torch.int32, device=device).reshape(4, width)
        self.kv = [torch.randn(4 * width, 2, 4, device=device) for _ in range(layers)]
        options.setdefault("kv", self.kv)
        self.canary = Canary(
            num_slots=4 * width, capacities=capacities(verify), mode=mode, device=device, backend=backend, **options
        )

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def batch(self, *requests, salt=None, **changes):
        """Each request is (row, prefix length, extend length)."""
        rows, prefixes, extends = zip(*requests, strict=True)
        arguments = {
            "req_pool_indices": self.ints(*rows),
            "prefix_lens": self.ints(*prefixes),
            "extend_seq_lens": self.ints(*extends),
            "req_to_token": self.table,
            "input_ids": self.ints(*(t for row, old, new in requests for t in tokens_of(row, old + new)[old:])),
            "out_cache_loc": torch.cat([self.table[row, old : old + new] for row, old, new in requests]),
            "prefix_digests": self.ints(*(prefix_digest(tokens_of(row, old), salt) for row, old, _ in requests)),
        }
        return Batch(**arguments | changes)

    def step(self, *requests, **changes):
        with self.canary.step(self.batch(*requests, **changes)):
            pass

    def found(self):
        return [(v.reason, v.row, v.position, v.slot) for v in self.canary.report().violations]

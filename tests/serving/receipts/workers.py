"""Workers with a pool, an `ArrivalChecker`, and no engine."""

import threading
from collections import Counter

import torch

from kvcanary import KVView
from kvcanary.serving.receipts import ArrivalChecker, ArrivedKV, HeldKV
from kvcanary.serving.recompute import LayerGroup, Span
from kvcanary.serving.settings import Settings

LAYERS, HEADS, WIDTH, SLOTS = 4, 4, 32, 256
# The order of a layer's dimensions in memory: pages, tokens, heads, and each head's elements.
LAYOUTS = ["pthe", "phte", "hpte", "phet"]


def text(length, seed=0):
    return torch.randint(1000, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def computed(length, seed=0, dtype=torch.bfloat16):
    """`[layers, tokens, heads, elements]`, as the whole model would hold it."""
    return torch.randn(LAYERS, length, HEADS, WIDTH, generator=torch.Generator().manual_seed(seed)).to(dtype)


class Worker:
    """It is its own guard."""

    def __init__(
        self, rank=0, ranks=1, page=16, layout="pthe", dtype=torch.bfloat16, device="cpu", model=b"m", **options
    ):
        self.settings, self.lock, self.steps = Settings("log", **options), threading.RLock(), 0
        self.violations, self.gaps, self.totals, self.dropped = [], [], Counter(), []
        self.heads, self.device = slice(rank * HEADS // ranks, (rank + 1) * HEADS // ranks), device
        sizes = {"p": SLOTS // page, "t": page, "h": HEADS // ranks, "e": WIDTH}
        layers = [torch.randn([sizes[dim] for dim in layout], device=device).to(dtype) for _ in range(LAYERS)]
        views = [KVView(layer, layout.index("p"), layout.index("t")) for layer in layers]
        self.group = LayerGroup("attention", list(enumerate(views)), first_head=self.heads.start)
        self.checker = ArrivalChecker(self, model)

    def found(self, violation, pages=()):
        self.violations.append(violation)
        self.dropped += pages

    def poll(self, may_raise=True):
        """It has no canary."""

    def does_not_check(self, text):
        self.gaps.append(text)

    def add_to_totals(self, **counts):
        self.totals.update(counts)

    def hold(self, kv, first=0):
        """Put its heads of `kv` in slots of its own choice, from position `first` on."""
        slots = torch.randperm(SLOTS, device=self.device)[first : kv.shape[1]]
        for layer, view in self.group.views:
            view.write(slots, kv[layer, first:, self.heads].to(self.device))
        return [Span(self.group, slots, first)]

    def write(self, tokens, kv, **fields):
        self.checker.wrote([HeldKV(request_id="writer", tokens=tokens, spans=self.hold(kv), **fields)])
        self.checker.drain()

    def send(self, tokens, kv, **fields):
        return self.checker.hand_over(HeldKV(request_id="sender", tokens=tokens, spans=self.hold(kv), **fields))()

    def begin_to_load(self, tokens, kv, first=0, **fields):
        self.checker.arrived([ArrivedKV(request_id="reader", tokens=tokens, spans=self.hold(kv, first), **fields)])

    def load(self, tokens, kv, **fields):
        """The name of the outcome, or of the reason if it is bad. None, if it is yet to be judged."""
        self.begin_to_load(tokens, kv, **fields)
        return self.settle()

    def settle(self):
        for _, outcome in self.checker.settle():
            return self.violations[-1].reason.name if outcome.name == "BAD" else outcome.name
        return None


def flipped(kv, element, bit=0):
    kv = kv.clone()
    kv.view(torch.uint8).view(-1)[element * kv.element_size() + bit // 8] ^= 1 << bit % 8
    return kv


def rounded_otherwise(kv, first_layer=1, first_token=0):
    """As another batch would compute it: a little off, from some layer and some token on."""
    kv = kv.clone()
    part = kv[first_layer:, first_token:]
    part.copy_(part.float() * (1 + 0.01 * torch.randn(part.shape, generator=torch.Generator().manual_seed(1))))
    return kv

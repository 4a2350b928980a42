"""Prefill in one process and decode in another: once healthy, and once with a layer that was sent too early.

    python examples/prefill_decode.py [cpu|cuda]

The two engines lay their KV out differently and use different slots. Only the handle's bytes go through the pipe.
"""

import multiprocessing
import sys
from multiprocessing.connection import Connection

import torch

from kvcanary import Batch, Canary, CanaryLaunchCapacities, CanaryViolation, KVView, prefix_digest
from kvcanary.transport import CudaVmmMemoryPool, Handle, HostMemoryPool, PoolConsumer, receive_kv, send_kv

LAYERS, HEADS, DIM, PAGE, SLOTS = 4, 2, 16, 4, 64
PROMPT = [11, 7, 42, 7, 99, 3, 18, 5, 64, 21]
SCENARIOS = ("healthy", "stale layer")
TIMEOUT = 120


def new_canary(kv: list[KVView]) -> Canary:
    capacities = CanaryLaunchCapacities.from_args(
        req_to_token_pool_size=1, max_seq_len_per_req=SLOTS, pool_slot_count=SLOTS
    )
    return Canary(num_slots=SLOTS, capacities=capacities, kv=kv)


def forward(canary: Canary, slots: torch.Tensor, prefix: list[int], tokens: list[int]) -> None:
    """Stands in for a model: it writes random KV for the new tokens of one request, which owns `slots`."""
    new_slots = slots[len(prefix) : len(prefix) + len(tokens)]
    batch = Batch(
        req_pool_indices=slots.new_tensor([0]),
        prefix_lens=slots.new_tensor([len(prefix)]),
        extend_seq_lens=slots.new_tensor([len(tokens)]),
        req_to_token=slots[None],
        input_ids=slots.new_tensor(tokens),
        out_cache_loc=new_slots,
        prefix_digests=slots.new_tensor([prefix_digest(prefix)]),
    )
    with canary.step(batch):
        for view in canary.kv:
            view.write(new_slots, torch.randn(len(tokens), HEADS, DIM, dtype=torch.bfloat16, device=slots.device))


def prefill(decoder: Connection, device: str) -> None:
    layers = torch.zeros(2 * LAYERS, SLOTS, HEADS, DIM, dtype=torch.bfloat16, device=device)
    canary, slots = new_canary([KVView(layer) for layer in layers]), torch.arange(len(PROMPT), device=device)
    if device == "cuda":
        pool = CudaVmmMemoryPool(4 << 20, 0.01, base_gpu_id=0, consumer_count=1, allow_posix_fallback=True)
    else:
        pool = HostMemoryPool(4 << 20, 0.01, consumer_count=1)
    with pool, canary:
        for scenario in SCENARIOS:
            earlier = layers[5].clone()
            forward(canary, slots, [], PROMPT)
            if scenario == "stale layer":
                layers[5] = earlier  # what the transfer sees if it does not wait for this layer's write
            decoder.send_bytes(send_kv(pool, canary, slots).to_bytes())
        if not pool.drain(TIMEOUT):
            sys.exit("the decoder did not read its KV")


def decode(prefiller: Connection, device: str) -> None:
    layers = torch.zeros(2 * LAYERS, SLOTS // PAGE, HEADS, PAGE, DIM, dtype=torch.bfloat16, device=device)
    canary = new_canary([KVView(layer, page_dim=0, token_dim=2) for layer in layers])
    slots = torch.arange(32, SLOTS, device=device)
    handles = []
    for _ in SCENARIOS:
        if not prefiller.poll(TIMEOUT):
            sys.exit("the prefiller sent nothing")
        handles.append(Handle.from_bytes(prefiller.recv_bytes()))
    with PoolConsumer(handles[0], rank=0) as consumer, canary:
        for scenario, handle in zip(SCENARIOS, handles, strict=True):
            try:
                receive_kv(consumer, handle, canary, slots[: len(PROMPT)])
            except CanaryViolation as violation:
                print(f"{scenario}: caught on arrival\n{violation}")
                continue
            tokens = list(PROMPT)
            for token in (8, 15, 16):
                forward(canary, slots, tokens, [token])
                tokens.append(token)
            canary.assert_clean()
            print(
                f"{scenario}: {len(PROMPT)} tokens arrived intact, and {canary.report().steps} decode steps are clean"
            )


if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"
    if device not in ("cpu", "cuda"):
        sys.exit("usage: prefill_decode.py [cpu|cuda]")
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=prefill, args=(sender, device), daemon=True)
    process.start()
    sender.close()
    decode(receiver, device)
    process.join(TIMEOUT)
    sys.exit(process.exitcode != 0)

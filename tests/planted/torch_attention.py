"""Small paged kernels in PyTorch, each with a switch that plants one bug."""

import torch

TILE, SPLITS = 32, 4


def read_counts(bug, length, oldest):
    """How often the kernel visits each position, as it walks tiles within splits."""
    counts = torch.ones(length)
    share = -(-length // SPLITS)
    if bug == "last tile skipped when it holds one key" and length > TILE and length % TILE == 1:
        counts[-1] = 0
    if bug == "window's first tile skipped when it holds one key" and oldest % TILE == TILE - 1:
        counts[oldest] = 0
    if bug == "last split dropped" and length > SPLITS * TILE:
        counts[(SPLITS - 1) * share :] = 0
    if bug == "splits overlap by one" and length > TILE:
        counts[share::share] = 2
    if bug == "split length rounded down" and length > SPLITS * TILE and length // SPLITS % TILE == 0:
        counts[length // SPLITS * SPLITS :] = 0
    return counts


def gather(cache, slots, wrap=False):
    if wrap:
        slots = (slots * cache.stride(1)).int().long() // cache.stride(1)
    return cache.flatten(0, 1)[slots].float()


def attention_with(bug=None, rounded=False):
    """If `rounded`, scores and weights pass through the narrow types, as in the least careful of real kernels."""

    def attention(
        q, k_cache, v_cache, table, starts, seq_lens, window, parents=None, sinks=None, alibi_slopes=None, soft_cap=None
    ):
        size, heads, kv_heads = k_cache.shape[1], q.shape[1], k_cache.shape[2]
        out = q.new_full((*q.shape[:2], v_cache.shape[3]), torch.nan)
        kv_head = torch.arange(heads) % kv_heads if bug == "wrong GQA head" else torch.arange(heads) * kv_heads // heads
        for row, (first, last) in enumerate(zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)):
            if first == last:
                continue
            length, count = int(seq_lens[row]), last - first
            prefix, reach = length - count, (window or length) + (bug == "window one too wide")
            columns = torch.arange(-(-length // size) * size)
            positions, related = columns.clone(), columns <= torch.arange(prefix, length)[:, None]
            if parents is not None and bug != "tree read as a chain":
                for node, parent in enumerate(parents[first:last].tolist()):
                    related[node] = related[parent] if parent >= 0 else columns < prefix
                    related[node, prefix + node] = True
                    positions[prefix + node] = related[node].sum() - 1
            if bug == "causal mask one too far":
                related = (columns <= torch.arange(prefix, length)[:, None] + 1) & (columns < length)
            distance = positions[prefix:length, None] - positions
            oldest = max(0, prefix - reach + 1)
            counts = torch.nn.functional.pad(read_counts(bug, length, oldest), (0, len(columns) - length))
            counts = counts * (related & (distance < reach))

            pages = table[row].cpu().long()[columns // size]
            slots = (pages % 2**16 if bug == "16-bit page number" else pages) * size + columns % size
            if bug == "entry 512 repeats 511" and length > 512:
                slots[512] = slots[511]
            k = gather(k_cache, slots.roll(1) if bug == "K from the slot before" and length == len(slots) else slots)
            v = gather(v_cache, slots, wrap=bug == "32-bit V offset")
            k, v = k[:, kv_head * (bug != "K always from head 0")].cpu(), v[:, kv_head].cpu()
            v[:oldest] = 0
            if bug != "last page's tail multiplied by 0":
                v[length:] = 0

            scale = q.shape[2] ** -0.5 * (1.1 if bug == "scale 10% off" else 1)
            scores = torch.einsum("thd,nhd->htn", q[first:last].cpu().float(), k)
            scores = (scores.to(q.dtype) * scale).float() if rounded else scores * scale
            if soft_cap and bug != "soft cap ignored":
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if alibi_slopes is not None and bug != "ALiBi ignored":
                scores = scores - alibi_slopes.cpu()[:, None, None] * distance
            scores = scores.masked_fill(counts == 0, -torch.inf)
            extra = torch.full(
                (heads, 1, 1), 0.0 if bug == "one padding key unmasked" and length % TILE else -torch.inf
            )
            if sinks is not None and bug != "sinks ignored" and (bug != "sinks lost in splits" or length < 512):
                extra = sinks.cpu()[:, None, None]
            top = torch.maximum(scores.amax(-1, keepdim=True), extra).clamp(min=-1e30)
            weights = (scores - top).exp() * counts
            total = weights.sum(-1, keepdim=True) + (extra - top).exp()
            weights = weights.to(v_cache.dtype).float() if rounded else weights
            out[first:last] = (weights @ v.transpose(0, 1) / total).transpose(0, 1).to(out)
        return out

    return attention


def store_with(bug=None):
    def store(k, v, k_cache, v_cache, slot_mapping):
        slots = slot_mapping.clamp(min=0) if bug == "padding goes to slot 0" else slot_mapping
        real = slots >= (-1 if bug == "padding goes before the cache" else 0)
        for new, cache in ((k, k_cache), (k if bug == "K stored as V" else v, v_cache)):
            row = cache.stride(1)
            targets = (slots * row).int().long() // row if bug == "32-bit offset" else slots
            new = new.to({"passes through bf16": torch.bfloat16, "passes through fp16": torch.half}.get(bug, new.dtype))
            # From one slot before the cache, as a pointer can.
            shape = (len(cache) * cache.shape[1] + 1, *cache.shape[2:])
            rows = cache.as_strided(shape, cache.stride()[1:], cache.storage_offset() - row)
            rows.view(torch.uint8)[targets[real] + 1] = new[real].to(cache.dtype).view(torch.uint8)
        if bug == "input changed":
            k.zero_()

    return store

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
    return cache[slots // cache.shape[1], slots % cache.shape[1]].float()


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
            narrow = (
                q.dtype if bug == "scores in fp16" else torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float
            )
            scores = (scores.to(narrow) * scale).float() if rounded or bug == "scores in fp16" else scores * scale
            if soft_cap and bug != "soft cap ignored":
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if alibi_slopes is not None and bug != "ALiBi ignored":
                scores = scores - alibi_slopes.cpu()[:, None, None] * distance
            scores = scores.clamp(-80, 80) if bug == "scores clamped" else scores
            unmasked, scores = scores, scores.masked_fill(counts == 0, -torch.inf)
            extra = torch.full(
                (heads, 1, 1), 0.0 if bug == "one padding key unmasked" and length % TILE else -torch.inf
            )
            if sinks is not None and bug != "sinks ignored" and (bug != "sinks lost in splits" or length < 512):
                extra = sinks.cpu()[:, None, None]
            top = (unmasked if bug == "maximum before the mask" else scores).amax(-1, keepdim=True)
            top = torch.maximum(top, extra).clamp(min=-1e4 if bug == "maximum starts at -10,000" else -1e30)
            weights = (scores - top).exp() * counts
            total = weights.sum(-1, keepdim=True) + (extra - top).exp()
            weights = weights.to(v_cache.dtype).float() if rounded else weights
            sums = weights @ v.transpose(0, 1)
            out[first:last] = ((sums.half() if bug == "sums in fp16" else sums) / total).transpose(0, 1).to(out)
        return out

    return attention


def from_before(cache):
    """The cache's bytes with one more page in front, which a pointer can reach."""
    shape = (len(cache) + 1, *cache.shape[1:])
    return cache.as_strided(shape, cache.stride(), cache.storage_offset() - cache.stride(0)).view(torch.uint8)


def store_with(bug=None):
    def store(k, v, k_cache, v_cache, slot_mapping, k_scale=1.0, v_scale=1.0):
        slots = slot_mapping.clamp(min=0) if bug == "padding goes to slot 0" else slot_mapping
        real = slots >= (-1 if bug == "padding goes before the cache" else 0)
        if bug == "stops at the first padding":
            real = real.cumprod(0).bool()
        if bug == "a run is judged by its ends" and len(slots) and slots[-1] - slots[0] == len(slots) - 1:
            slots = torch.where(real, torch.arange(len(slots), device=slots.device) + slots[0], slots)
        if bug == "at most 256 tokens":
            real[256:] = False
        if bug == "V with K's token stride":
            v = v.as_strided(v.shape, (min(k.stride(0), v.stride(0)), *v.stride()[1:]))
        if bug == "V with the K cache's strides":
            v_cache = v_cache.as_strided(v_cache.shape, k_cache.stride())
        v_scale = k_scale if bug == "K's scale for V" else v_scale
        for new, cache, scale in ((k, k_cache, k_scale), (k if bug == "K stored as V" else v, v_cache, v_scale)):
            row, size, most = cache.stride(1), cache.shape[1], torch.finfo(cache.dtype).max
            targets = ((slots * row).int().long() // row if bug == "32-bit offset" else slots)[real]
            new = new.to({"passes through bf16": torch.bfloat16, "passes through fp16": torch.half}.get(bug, new.dtype))
            new = (new[real].float() / scale).clamp(-most, most)
            if bug == "clamps at 240":
                new = new.clamp(-240, 240) if cache.itemsize == 1 else new
            if bug == "truncates" and cache.dtype == torch.float8_e4m3fn:
                new = (new.view(torch.int32) & -(1 << 20)).view(torch.float32)
            from_before(cache)[targets // size + 1, targets % size] = new.to(cache.dtype).view(torch.uint8)
        if bug == "input changed":
            k.zero_()

    return store


def copy_with(bug=None):
    def copy(source, destination, source_pages, destination_pages):
        source, destination = source.view(torch.uint8), destination.view(torch.uint8)
        if bug == "at most 1,024 pages":
            source_pages, destination_pages = source_pages[:1024], destination_pages[:1024]
        if bug == "list taken as contiguous":
            source_pages = source_pages.as_strided(source_pages.shape, (1,))
        if bug == "runs found in one list only":
            source_pages = source_pages.clone()
            for index in (destination_pages.diff() == 1).nonzero().flatten().tolist():
                source_pages[index + 1] = (source_pages[index] + 1) % len(source)
        if bug == "page 0 skipped":
            source_pages, destination_pages = source_pages[source_pages > 0], destination_pages[source_pages > 0]
        if bug == "page stride from the shape":
            source = source.as_strided(source.shape, (source[0].numel(), *source.stride()[1:]))
        if bug == "16-bit page number":
            destination_pages = destination_pages % 2**16
        width = source.shape[-1] // 8 * 8 if bug == "whole words only" else None
        destination[destination_pages, ..., :width] = source[source_pages, ..., :width]
        if bug == "source cleared":
            source[source_pages] = 0

    return copy

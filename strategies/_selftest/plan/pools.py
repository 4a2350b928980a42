"""KV in every form that the kernels tell apart, and pools and tables that are gigabytes large."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from kvcanary.records import MAX_POSITIONS, MAX_TAIL_PAGE, PIECE_WORDS, RESERVED_SLOTS, WHOLE_ROW_BYTES

from ..._forward.batch_form import BatchForm
from ..._forward.damage.registry import DAMAGE, Need
from ..._forward.kv_layouts import DTYPES, KVLayout, LayerCase
from ..._forward.origin import Origin
from ..._forward.step_case import Damage, RequestGroup, StepCase
from ..steps import STRICT
from .case_maker import FLOATS, LONE_FLAWS, CaseMaker, around, group


def kv(plan: CaseMaker) -> Iterator[StepCase]:
    """Every unit at every width, rows that end at a piece's edge, and layers at the edges of a batch of pieces."""
    tuning, floats = plan.tuning, plan.random.sample(FLOATS, len(FLOATS))

    def layer(size: int, unit: int) -> LayerCase:
        fitting = [name for name in floats if size % DTYPES[name].itemsize == 0 and DTYPES[name].itemsize <= unit]
        floats.append(floats.pop(floats.index(fitting[0])))
        itemsize = DTYPES[fitting[0]].itemsize
        return LayerCase(fitting[0], 1, size // itemsize, offset={16: 0, 4: 4 // itemsize, 1: 1}[unit])

    def victims(number: int, layer: LayerCase, most: int) -> list[RequestGroup]:
        """Bursts that go through the row's last words, which are all of them unless `most` is fewer."""
        words = -(-layer._row_bytes // 4)
        hits = min(words, PIECE_WORDS + 9) if plan.on_gpu else min(words, most)
        aim: dict[str, Any] = {"layer": number, "byte": 4 * (words - hits), "hits": hits}
        bursts = [plan.victim(kind, 0, hits, **aim) for kind in ("odd_nan", "poison_run", "nearly_poison")]
        return [*bursts, plan.victim("flipped_bit", hits, 0, **aim)]

    def case(layers: list[LayerCase], most: int = 8, aimed: Iterable[int] | None = None, **more: Any) -> StepCase:
        numbers = range(len(layers)) if aimed is None else aimed
        requests = [request for number in numbers for request in victims(number, layers[number], most)]
        others = [plan.victim(kind, 2, 2) for kind in ("skipped_write", "skipped_first_write", "freed_slot", None)]
        return plan.case(requests + others, layers, **STRICT | more)

    piece, ahead = 4 * PIECE_WORDS, tuning.kv_batch
    yield case([layer(4 * tuning.kv_widths[0], unit) for unit in (16, 4, 1)], most=tuning.kv_widths[0])
    kinds = ("odd_nan", "nearly_non_finite")
    bursts = [group(0, 90, kind, layer=number, hits=90) for number in range(len(floats)) for kind in kinds]
    yield plan.case(bursts, [LayerCase(name, 1, 16 // DTYPES[name].itemsize) for name in floats], check_finite=True)
    yield case([layer(piece + 16, 16), layer(piece + 20, 4), layer(piece + 7, 1)], most=12)
    for unit, batch in ((16, ahead), (4, (ahead + 1) // 2)):
        yield case([layer(32, unit)] * (2 * batch + 1), 2, [0, *around(batch, 2 * batch - 1)], programs=2)
    yield case([layer(size, 1 if size % 4 else 4) for size in (1, 3, 4, 6, 8, 12, 15, 20, 28)], most=2)
    strided = [LayerCase("float16", 3, 8, "phtd"), LayerCase("float32", 3, 3, "pthd", 1), LayerCase("int64", 2, 3)]
    strided += [
        LayerCase("bfloat16", 2, 5, "pdth"),
        LayerCase("float32", 1, 4, "phdt"),
        LayerCase("uint8", 2, 16, gap=2),
    ]
    yield case(strided, most=3, kv_page_size=6, split_pages=True)
    yield case([LayerCase("float16", 3, 400, "phtd"), LayerCase("float32", 2, PIECE_WORDS, "phtd")], 4, kv_page_size=2)
    anywhere = [group(1, 1, "flipped_bit", byte=plan.random.randrange(WHOLE_ROW_BYTES))]
    yield plan.case(anywhere, [layer(WHOLE_ROW_BYTES + 32, 16)])  # of a state, it would be sampled
    for lower, width in pairwise(tuning.kv_widths):
        yield case([layer(4 * width, 16)], most=4)
        yield case([layer(4 * lower + 1, 1)], most=2)
    for budget, step in ((0, 1), (RESERVED_SLOTS + 5, 3)):  # more reserved slots than a step searches
        size = RESERVED_SLOTS + 9
        lengths = (0, 1, size - 1, size, size + 1)
        requests = [group(1, 1, "unowned_nan", 1, variant=1, hits=1), group(1, 1, padding=True)]
        requests += [group(n, n % 2, "unowned_nan", hits=2 * size) for n in lengths]
        options: dict[str, Any] = {"page_size": size, "convention": "vllm", "audit_budget": budget, "step": step}
        yield plan.case(requests, plan.twins()[:1], check_finite=True, **options)
    requests = [group(1, 0, "unowned_nan", MAX_TAIL_PAGE - 2)]
    options = {"page_size": MAX_TAIL_PAGE, "convention": "plain", "check_finite": True}
    yield plan.case(requests, [LayerCase("float16", 1, 8)], **options)
    tails = [group(n, n % 3, "unowned_nan", at, hits=1) for n in range(9) for at in range(3)]
    for window in (None, 1):
        yield plan.case(tails, plan.twins(), page_size=4, convention="plain", check_finite=True, sliding_window=window)


def long_states(plan: CaseMaker) -> Iterator[StepCase]:
    """A pool with a long state is read by a kernel of its own, which shares each family's pieces among sets of warps.

    So every unit must meet that kernel too: in a long layer, and in a short one that leaves some sets with no piece.
    """
    elements = WHOLE_ROW_BYTES // 2 + 16 * plan.random.randint(1, 9)
    long = {unit: LayerCase("bfloat16", 1, elements, offset=offset) for unit, offset in ((16, 0), (4, 2), (1, 1))}
    short = {
        16: LayerCase("float16", 2, 8),
        4: LayerCase("float32", 3, 5, "ptdh"),
        1: LayerCase("bfloat16", 3, 8, "ptdh"),
    }
    for layers in ([*short.values(), long[16]], [long[4], short[16], long[1]]):
        requests = [plan.victim("flipped_bit", 1, 1, layer=layers.index(short[16])), group(1, 1)]
        options: dict[str, Any] = {"convention": "plain", "kv_page_size": 1, "check_finite": True}
        yield plan.case(requests, layers, form=BatchForm("states"), **options)


def opaque(plan: CaseMaker) -> Iterator[StepCase]:
    """Opaque pages that one tile holds, and ones that take several; beside rows and alone; near and far."""

    def requests(page: int) -> list[RequestGroup]:
        victims = [
            plan.victim(kind, 2 * page + 1, 1, 0, variant=variant)
            for kind, damage in DAMAGE.items()
            if Need.OPAQUE in damage.needs
            for variant in range(damage.variants)
        ]
        # These come to a page that is being filled with records of every kind, or write past it.
        unusual = [plan.victim(kind, 2, 1, 0) for kind in ("no_fingerprint", "flipped_bit", "reallocated_slot")]
        return [
            group(1, page + 1),
            *victims,
            group(1, 1, padding=True),
            *unusual,
            group(1, 2, "write_slot_out_of_range"),
        ]

    layers = (LayerCase("float16", 2, 8, "phdt"), LayerCase("uint8", 1, 5, "pdth", gap=1))
    # Its write slot names the changed page only in its low 32 bits, so that page must not be taken on trust.
    wrapping = RequestGroup(3, 1, (Damage("changed_opaque_page"), Damage("huge_write_slot", variant=2)))
    yield plan.case(
        [*requests(4), wrapping], plan.twins()[:1], opaque=KVLayout(layers, 4), page_size=4, int32=False, programs=3
    )
    # So few slots of this width fit in a tile that a page takes several, and the last of them is cut short.
    wide = KVLayout((LayerCase("float32", 1, PIECE_WORDS, "pdht"),), 7)
    yield plan.case([group(3, 6), group(5, 1)], opaque=wide, page_size=7, convention="plain", calls="callbacks")
    options: dict[str, Any] = {"page_size": 4, "spare_slots": 1, "trailing_padding": 1, "stray_padding": 1}
    yield plan.case(requests(2)[:5], opaque=KVLayout(layers[:1], 2), origin=Origin(page=2**15), **options)


def far(plan: CaseMaker) -> Iterator[StepCase]:
    """Each batch lies across the limit, or just past it."""

    def victims(kv: bool = False) -> list[RequestGroup]:
        kinds: list[str | None] = ["flipped_bit", "skipped_write", "non_finite"] if kv else []
        kinds += [*LONE_FLAWS, "entry_out_of_range", None]
        kinds += ["wrong_position", "misplaced_entry", "write_slot_mismatch", "wrong_digest", None]
        return [plan.victim(kind, 9, 3) for kind in kinds]

    paged: dict[str, Any] = {"page_size": 4, "kv_page_size": 4, "convention": "vllm"} | STRICT
    for bits, layer in ((32, LayerCase("float16", 2, 32)), (31, LayerCase("float8_e5m2", 1, 64, gap=4))):
        page_bytes = 4 * layer.heads * (layer.head_dim + layer.gap) * DTYPES[layer.dtype].itemsize
        yield plan.case(victims(True), [layer], origin=Origin(page=2**bits // page_bytes - 9), **paged)
    origin = Origin(page=2**16 - 20, row=2**20 - 7, row_stride=2**11 + 1)
    yield plan.case(victims(True), plan.twins(), origin=origin, int32=True, table_int32=True, **paged)
    yield plan.case(
        victims(), origin=Origin(page=2**28 - 20, row=2**16 - 7, row_stride=2**13 + 1), int32=False, table_int32=False
    )
    yield plan.case(victims(), origin=Origin(position=MAX_POSITIONS), sliding_window=7, ring=True, page_size=3)
    origin = Origin(position=MAX_POSITIONS)
    yield plan.case(victims()[:6], origin=origin, sliding_window=5000, page_size=4093, convention="plain")
    requests = [*victims(True), group(3, 2, "skipped_first_write"), group(1, 1, "unowned_nan")]
    yield plan.case(requests, plan.twins()[:1], origin=Origin(page=2**13 + 9), **paged)
    for order in ("tphd", "hptd"):  # the strides of tokens, and of heads, pass 2^31 themselves
        layer, origin = LayerCase("bfloat16", 2, 8, order), Origin(page=2**26 + 9)
        options = paged | {"page_size": 2, "kv_page_size": 2}
        yield plan.case(victims(True), [layer], origin=origin, split_pages=order == "tphd", **options)
    if not plan.on_gpu:  # these would take 16 GiB or more
        origin = Origin(page=2**31 - 400, row=2**20, row_stride=2**12 + 1)
        yield plan.case(victims(True), [LayerCase("float32", 1, 1)], origin=origin, **STRICT)
        origin, options = Origin(page=2**26), paged | {"kv_page_size": 6, "split_pages": True}
        yield plan.case(victims(True), [LayerCase("float16", 2, 8, "tphd")], origin=origin, **options)

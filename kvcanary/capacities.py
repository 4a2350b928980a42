"""How much work one forward may bring."""

from dataclasses import dataclass, fields

from . import validation

# A prefix that several requests share is verified once for each of them.
_SHARING_FACTOR = 3


@dataclass(frozen=True, kw_only=True)
class CanaryLaunchCapacities:
    """Limits on one batch. Too many requests or new tokens is an error; too many prefix entries is an overflow.

    Args:
        per_forward_verify_capacity: Prefix entries that are checked in one batch. A shared prefix counts once a
            request.
        per_forward_write_req_capacity: Requests in one batch, padding included.
        per_forward_write_entry_capacity: New tokens in one batch, padding included.
    """

    per_forward_verify_capacity: int
    per_forward_write_req_capacity: int
    per_forward_write_entry_capacity: int

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, validation.positive(field.name, getattr(self, field.name)))

    @classmethod
    def from_args(
        cls,
        *,
        req_to_token_pool_size: int,
        max_seq_len_per_req: int,
        pool_slot_count: int,
        max_prefill_tokens: int = 16384,
        chunked_prefill_size: int | None = None,
        cuda_graph_max_bs: int = 0,
        speculative_num_draft_tokens: int | None = None,
    ) -> "CanaryLaunchCapacities":
        """Derive capacities from an engine's settings.

        Args:
            req_to_token_pool_size: How many requests the engine can run at once.
            max_seq_len_per_req: The longest request, prompt and output together.
            pool_slot_count: Slots in the KV pool.
            max_prefill_tokens: New tokens in one prefill.
            chunked_prefill_size: The size of a prefill's chunks. None or a negative number means no chunking.
            cuda_graph_max_bs: The largest batch that a graph is padded to.
            speculative_num_draft_tokens: Tokens of one request in a step that verifies drafts.
        """
        rows = validation.positive("req_to_token_pool_size", req_to_token_pool_size)
        longest = validation.positive("max_seq_len_per_req", max_seq_len_per_req)
        slots = validation.positive("pool_slot_count", pool_slot_count)
        graph_bs = validation.non_negative("cuda_graph_max_bs", cuda_graph_max_bs)
        drafts = 0
        if speculative_num_draft_tokens is not None:
            drafts = validation.non_negative("speculative_num_draft_tokens", speculative_num_draft_tokens)
        prefill = validation.positive("max_prefill_tokens", max_prefill_tokens)
        chunk = -1 if chunked_prefill_size is None else validation.integer("chunked_prefill_size", chunked_prefill_size)

        requests = max(graph_bs, rows)
        # Without chunking, one long prompt runs whole.
        prefill = max(prefill, longest) if chunk < 0 else min(prefill, chunk)
        return cls(
            per_forward_verify_capacity=_SHARING_FACTOR * slots,
            per_forward_write_req_capacity=requests,
            per_forward_write_entry_capacity=max(requests * max(1, drafts), prefill),
        )

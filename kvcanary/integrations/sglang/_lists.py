"""The flat lists that SGLang's Triton backend copies out of `req_to_token`, and that its decode kernel reads.

Each forward fills them anew on its own stream, and the scheduler never writes to them. So, unlike the table, they can
be read when the forward has been launched. Those of a prefill, or of a step that verifies drafts, leave out the new
tokens, and some kernels for those read others.
"""

from typing import Any, NamedTuple

import torch
from sglang.srt.layers.dp_attention import require_mlp_sync
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_spec


class FlatList(NamedTuple):
    slots: torch.Tensor
    bounds: torch.Tensor
    window: int | None = None  # it counts the query


class DecodeLists:
    """Gives the full pool's list, and then the sliding-window pool's if `with_window`."""

    def __init__(self, backend: Any, with_window: bool) -> None:
        self._backend = backend
        self._windows = {name: backend.window_lengths[name] for name in backend.window_write_sub_pools if with_window}
        self.leaves_windows_out = len(self._windows) < len(backend.window_lengths)

    def graph_buffer(self) -> torch.Tensor | None:
        """None without graphs. If SGLang captures them again, it makes new buffers."""
        return getattr(self._backend, "cuda_graph_kv_indices", None)

    def in_graphs(self) -> list[FlatList]:
        """A replay leaves the backend's `forward_metadata` as some earlier forward had it."""
        backend = self._backend
        return [FlatList(backend.cuda_graph_kv_indices, backend.kv_indptr)] + [
            FlatList(backend.cuda_graph_window_kv_indices[name], backend.window_kv_indptr[name], window)
            for name, window in self._windows.items()
        ]

    def of_last_eager_forward(self) -> list[FlatList]:
        plan = self._backend.forward_metadata
        return [FlatList(plan.kv_indices, plan.kv_indptr)] + [
            FlatList(plan.windows[name].kv_indices, plan.windows[name].kv_indptr, window)
            for name, window in self._windows.items()
        ]


def decode_lists(runner: Any, with_window: bool) -> tuple[DecodeLists | None, list[str]]:
    """None if only the table can be checked; and what goes unchecked either way."""
    backend = runner.attn_backend.resolve(ForwardMode.DECODE)
    name = type(backend).__name__
    unchecked = f"the lists and page tables that {name} derives from req_to_token"
    if name != "TritonAttnBackend":
        return None, [unchecked]
    obstacles = {
        "speculation": get_spec().speculative_algorithm is not None,
        "two-batch overlap": type(runner.attn_backend).__name__ == "TboAttnBackend",  # each half has lists of its own
        "batches that are padded to other ranks'": require_mlp_sync(),  # a decode may then run as a prefill
        "these window pools": with_window and len(backend.window_write_sub_pools) != 1,
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        return None, [f"{unchecked}, with {obstacle}"]
    lists = DecodeLists(backend, with_window)
    windows = ["the lists of those sliding-window layers that have no checked pool of their own"]
    return lists, ["the lists that a prefill derives from req_to_token", *windows * lists.leaves_windows_out]

"""SGLang 1.0.1's Triton backend decodes with a sliding window that is one key too short. This needs no kvcanary.

python sglang_window_bug.py                        # on a GPU
TRITON_INTERPRET=1 python sglang_window_bug.py     # on a CPU, where Triton 3.6 needs NumPy below 2.4

A model with a window of 128 gives the backend 127, the keys before the query. Extend reads those and the query's own.
Decode gathers 127 keys with the query's own among them.
"""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd
from sglang.kernels.ops.attention.kv_indices import create_flashinfer_kv_indices_triton


@cache
def backend_function():
    """Taken from the installed file, since importing the backend would import all of the server."""
    path = Path(find_spec("sglang").origin).with_name("srt") / "layers/attention/triton_backend.py"
    tree, name = ast.parse(path.read_text()), "update_sliding_window_buffer"
    tree.body = [node for node in tree.body if getattr(node, "name", None) == name]
    exec(compile(tree, path, "exec"), scope := {"torch": torch})
    return scope[name]


def backend_indices(table, page_size, lengths, model_window):
    """The slots that the backend gathers. It gives decode the whole lengths, and extend those of the prefixes."""

    def gather(plan, *, req_pool_indices, seq_lens, indptr, out, kv_start_idx, **unused):
        create_flashinfer_kv_indices_triton[len(table),](
            table, req_pool_indices, seq_lens, indptr, kv_start_idx, out, table.stride(0), ENTRY_PAGE_SIZE=page_size
        )
        return True

    pool, rows = (
        SimpleNamespace(window_storage=None, pack_read_stream=gather),
        torch.arange(len(table)).to(table.device),
    )
    indptr = lengths.new_zeros(len(table) + 1)
    return backend_function()(indptr, pool, None, rows, model_window - 1, lengths, len(table), table.device)[:2]


if __name__ == "__main__":
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    table, length = torch.arange(256, dtype=torch.int32)[None], torch.tensor([201], dtype=torch.int32)
    q, k, v = torch.zeros(1, 2, 64).half(), torch.zeros(256, 1, 64).half(), torch.zeros(256, 1, 64).half()
    v[73] = 128  # the oldest key that position 200 must read. All 128 keys weigh the same, so the output must be 1
    extended, decoded, starts = torch.zeros_like(q), torch.zeros_like(q), torch.tensor([0, 1], dtype=torch.int32)
    extend_attention_fwd(
        *(q, k[200:201], v[200:201], extended, k, v, starts, *backend_indices(table, 1, length - 1, 128)),
        *(None, True, None, 1, 1.0, 1.0),
        sliding_window_size=127,
    )
    decode_attention_fwd(
        *(q, k, v, decoded, *backend_indices(table, 1, length, 128), torch.zeros(1, 2, 8, 64), torch.zeros(1, 2, 8)),
        *(torch.full_like(length, 8), 8, 64**-0.5, 1.0, 1.0),
    )
    print(f"Position 200 should give 1. Extend gives {extended[0, 0, 0]:g}, and decode gives {decoded[0, 0, 0]:g}.")

"""Adds kvcanary's metrics to SGLang's `/metrics`.

`prometheus_client` is imported late. Imported before SGLang has named its folder, it would not share SGLang's metrics.
"""

import asyncio
import gzip
from typing import Any

from kvcanary.serving import status_files
from kvcanary.serving.metrics import Collector
from kvcanary.serving.patches import Hook, Patches

Headers = list[tuple[str, str]]


def hook_application(patches: Patches) -> None:
    """For SGLang 0.5.23, which serves a registry of its own through prometheus_client's application."""
    import prometheus_client

    def make_application(original: Hook, *args: Any, registry: Any, **kwargs: Any) -> Any:
        registry.register(Collector(status_files.folder()))
        return original(*args, registry=registry, **kwargs)

    patches.wrap(prometheus_client, "make_asgi_app", make_application)


async def render_with_ours(
    original: Hook, renderer: object, accept: str, accept_encoding: str, params: dict[str, list[str]]
) -> tuple[str, Headers, bytes]:
    """For the renderer of SGLang 1.0, which works in a helper process that loads no plugin."""
    from prometheus_client.exposition import gzip_accepted

    status, headers, page = await original(renderer, accept, "identity", params)
    compresses = gzip_accepted(accept_encoding)
    # In a thread, since this event loop also streams every client's tokens.
    page = await asyncio.to_thread(_with_ours, page, accept, params.get("name[]"), compresses)
    return status, [*headers, ("Content-Encoding", "gzip")] if compresses else headers, page


def _with_ours(page: bytes, accept: str, names: list[str] | None, compresses: bool) -> bytes:
    from prometheus_client import CollectorRegistry
    from prometheus_client.exposition import choose_encoder

    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector(status_files.folder()))
    encode, _ = choose_encoder(accept)
    ours = encode(registry if names is None else registry.restricted_registry(names))
    page = ours.removesuffix(b"# EOF\n") + page  # OpenMetrics ends a page with that line
    return gzip.compress(page) if compresses else page

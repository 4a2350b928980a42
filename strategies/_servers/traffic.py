"""Traffic for a live server."""

from kvcanary.serving.traffic import PROPERTY, ServerTraffic

from .._saved.registry import saved_as

saved_as(PROPERTY)(ServerTraffic)

"""Notices that a model's weights have changed. transformers has no call for that: a trainer just writes to them."""

import time

import torch

from kvcanary.serving.weights import is_readable, sample_digest

from . import release

_SAMPLED = 256  # elements of each parameter
_SHARE_OF_TIME = 0.002  # that a busy engine spends on looking


class WeightsWatch:
    """torch counts the writes to a tensor, but not those through `.data`. A sample of the values shows those."""

    def __init__(self) -> None:
        self._signature: object = None
        self._parameters: list[torch.Tensor] = []
        self._writes = -1
        self._next_look = 0.0

    def were_written(self) -> bool:
        """Whether torch has counted a write since the last look. This takes microseconds."""
        return _writes_to(self._parameters) != self._writes

    def is_worth_a_look(self) -> bool:
        return time.monotonic() >= self._next_look or self.were_written()

    def have_changed(self, model: torch.nn.Module) -> bool:
        """Since the last call. This takes milliseconds, and waits for the device."""
        began = time.monotonic()
        self._parameters = _counting(model)
        self._writes = _writes_to(self._parameters)
        before, self._signature = self._signature, _signature_of(model)
        self._next_look = began + (time.monotonic() - began) / _SHARE_OF_TIME
        return before is not None and before != self._signature

    def differ(self, model: torch.nn.Module) -> bool:
        """The same, but the next call of `have_changed` still finds the change."""
        return self._signature != _signature_of(model)


def _counting(model: torch.nn.Module) -> list[torch.Tensor]:
    """A tensor that was made in inference mode has no count of its writes."""
    return [parameter for parameter in model.parameters() if not parameter.is_inference()]


def _writes_to(parameters: list[torch.Tensor]) -> int:
    return sum(parameter._version for parameter in parameters)


def counted_changes(model: torch.nn.Module) -> object:
    """It differs after any write that torch counts, and after a switch to another adapter. It reads no weight."""
    return _writes_to(_counting(model)), set(map(release.adapter_choice, model.modules()))


def _signature_of(model: torch.nn.Module) -> object:
    readable = filter(is_readable, (parameter.data for parameter in model.parameters()))
    return counted_changes(model), sample_digest(readable, _SAMPLED)

"""The cases that a campaign gives one kernel. Each kind of kernel fills this outline in.

A case has settings, such as its types and strides, and work, such as its requests. Each setting is an axis, whose first
value is the plainest. A variant is one value from each axis.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random
from typing import Any, ClassVar

import torch

from kvcanary.kernel_kinds import KernelKind

from .calling import Kernel
from .probing import Probes
from .strides import Stride
from .support import TypePair, support_of

# On a GPU a new variant may cost a compile, so one is added only after this many drawn cases.
_CASES_A_VARIANT = 25
_CHANCE_OF_PLAINEST = 0.25


@dataclass(frozen=True, eq=False)
class Setting:
    """One value of an axis."""

    words: str  # empty for the absence of a feature
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the case
    batch_fields: Mapping[str, Any] = field(default_factory=dict)  # of its batch
    names: tuple[str, ...] = ()  # for a finding's cause, where that of its axis would not tell two bugs apart

    def applied_to(self, case: Any) -> Any:
        batch = {"batch": replace(case.batch, **self.batch_fields)} if self.batch_fields else {}
        return replace(case, **self.fields, **batch)

    def is_in(self, case: Any) -> bool:
        return all(getattr(case, name) == value for name, value in self.fields.items()) and all(
            getattr(case.batch, name) == value for name, value in self.batch_fields.items()
        )


def type_axis(pairs: Iterable[TypePair], cache_field: str) -> list[Setting]:
    return [
        Setting(" over ".join(filter(None, pair)), {"dtype": pair.tokens, cache_field: pair.cache}) for pair in pairs
    ]


def stride_axis(combinations: Iterable[tuple[Stride, ...]], allowed: Sequence[Stride]) -> list[Setting]:
    kept = dict.fromkeys(tuple(name for name in each if name in allowed) for each in [(), *combinations])
    return [Setting(f"{' and '.join(map(repr, each))} strides" if each else "", {"strides": each}) for each in kept]


def smaller_numbers(number: int, least: int) -> Iterator[int]:
    """From `least` up to one below `number`, in steps that halve."""
    excess = max(number - least, 0)
    return (number - (excess >> shift) for shift in range(excess.bit_length()))


class KernelSpace:
    KIND: ClassVar[KernelKind]
    PROBES: ClassVar[type[Probes]]
    FEATURES: ClassVar[tuple[str, ...]]  # what the work of a campaign's cases should reach

    def __init__(self, kernel: Kernel, device: torch.device, seed: int) -> None:
        self.kernel, self.on_a_gpu, self.support = kernel, device.type == "cuda", support_of(kernel)
        self.probes = self.support.probes_among(tuple(self.PROBES.FOLLOWS))
        self.axes = self.make_axes()
        self.plainest = self._variant(axis[0] for axis in self.axes.values())
        # Each value beside the plainest of all the others, so that a refusal of one hides no other.
        self.singles = [self.plainest, *(each.applied_to(self.plainest) for a in self.axes.values() for each in a[1:])]
        # A few variants that between them have every value.
        turns = range(1, max(map(len, self.axes.values())))
        self.covering = [self._variant(axis[turn % len(axis)] for axis in self.axes.values()) for turn in turns]
        # The seed picks those that are added, so a campaign's workers share their compiles.
        self._variants, self._picker, self._drawn = [*self.covering, *self.singles], Random(seed), count(1)

    # What each kind supplies

    def make_axes(self) -> dict[str, list[Setting]]:
        """By the name that a finding's cause has for each."""
        raise NotImplementedError

    def blank_case(self) -> Any:
        """One with no settings yet, and little or no work."""
        raise NotImplementedError

    def planned(self, random: Random) -> Iterator[Any]:
        raise NotImplementedError

    def with_work(self, variant: Any, random: Random) -> Any:
        raise NotImplementedError

    def with_less_work(self, case: Any) -> Iterator[Any]:
        """Each is still one that the kernel is for."""
        raise NotImplementedError

    def features_of(self, case: Any) -> list[str]:
        raise NotImplementedError

    def obstacle(self, case: Any) -> str | None:
        """Why a saved case cannot be given to this kernel."""
        return None

    # What they share

    def _variant(self, settings: Iterable[Setting]) -> Any:
        case = self.blank_case()
        for setting in settings:
            case = setting.applied_to(case)
        return case

    def _random_variant(self, random: Random) -> Any:
        axes = self.axes.values()
        return self._variant(axis[0] if random.random() < _CHANCE_OF_PLAINEST else random.choice(axis) for axis in axes)

    def draw(self, random: Random) -> Any:
        if not self.on_a_gpu:
            return self.with_work(self._random_variant(random), random)
        if next(self._drawn) % _CASES_A_VARIANT == 0:
            self._variants.append(self._random_variant(self._picker))
        return self.with_work(random.choice(self._variants), random)

    def simpler(self, case: Any) -> Iterator[Any]:
        """One probe comes first, since that makes all later tries quick."""
        if len(case.probes) > 1:
            yield from (replace(case, probes=(name,)) for name in case.probes)
        for axis in self.axes.values():
            own = next((setting for setting in axis if setting.is_in(case)), axis[0])
            for setting in axis[: axis.index(own)]:
                if set(setting.names) <= set(own.names):  # or one bug could shrink into another
                    with suppress(ValueError):  # the case cannot have both this setting and its work
                        yield setting.applied_to(case)
        yield from self.with_less_work(case)

    def with_only(self, case: Any, names: Collection[str]) -> Any:
        """With its other unusual settings made plain, as far as its work allows."""
        for axis_name, axis in self.axes.items():
            own = next((setting for setting in axis[1:] if setting.is_in(case)), None)
            if own is None:
                continue
            own_names = set(own.names or [axis_name])
            if (kept := own_names & set(names)) != own_names:
                with suppress(ValueError):
                    case = next((each for each in axis if set(each.names) == kept), own).applied_to(case)
        return case

    def unusual_settings(self, case: Any) -> dict[str, str]:
        """The words for those that are not the plainest, by the names that they have in a finding's cause."""
        found = [(name, each) for name, axis in self.axes.items() for each in axis[1:] if each.is_in(case)]
        return {name: setting.words for axis_name, setting in found for name in setting.names or [axis_name]}

    def situations(self) -> list[str]:
        settings = [setting.words for axis in self.axes.values() for setting in axis if setting.words]
        return [*self.FEATURES, *settings, *(f"the probe {name}" for name in self.PROBES.FOLLOWS)]

    def reached_by(self, case: Any) -> list[str]:
        settings = [each.words for axis in self.axes.values() for each in axis if each.words and each.is_in(case)]
        return [*self.features_of(case), *settings]

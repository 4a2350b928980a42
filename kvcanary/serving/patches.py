"""Wrap the engine's methods, and put them back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

Hook = Callable[..., Any]  # hook(original, *arguments)


class HookSite(NamedTuple):
    """A method or a function of an engine's, as `wrap` and `follow` take it."""

    owner: Any
    name: str


def _arity(function: Callable[..., Any]) -> int | None:
    """How many arguments `function` names, or None if it takes any number."""
    parameters = inspect.signature(function).parameters.values()
    return None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(parameters)


def _check_fit(original: Hook, hook: Hook | None, leading: int) -> None:
    """`hook` must take `leading` arguments of its own, and then the engine's."""
    found, taken = _arity(original), None if hook is None else _arity(hook)
    if found is not None and taken is not None and found != taken - leading:
        raise TypeError(f"{original.__qualname__} takes {found} arguments, not {taken - leading}")


class Patches:
    """Wrappers on classes or instances. After `undo`, one that somebody still holds only passes calls through."""

    def __init__(self) -> None:
        self.active = True
        self._replaced: list[tuple[Any, str, Any, Hook]] = []

    def __bool__(self) -> bool:
        return bool(self._replaced)

    def wrap(self, owner: Any, name: str, hook: Hook) -> None:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self._call(hook, original, args, kwargs) if self.active else original(*args, **kwargs)

        _check_fit(original, hook, 1)
        self._replace(owner, name, original, wrapper)

    def _replace(self, owner: Any, name: str, original: Hook, wrapper: Hook) -> None:
        self._replaced.append((owner, name, vars(owner).get(name), wrapper))
        setattr(owner, name, functools.update_wrapper(wrapper, original))

    def _call(self, hook: Hook, original: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return hook(original, *args, **kwargs)

    def undo(self) -> None:
        self.active = False
        while self._replaced:
            owner, name, own, wrapper = self._replaced.pop()
            if vars(owner).get(name) is not wrapper:  # somebody has wrapped it in turn, and theirs must stay
                continue
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


class ReportingPatches(Patches):
    """Tells `on_failure` of what a hook itself raises, which the engine might swallow or die of.

    If `harmless`, the first such failure then turns every hook off, and the engine carries on as if there were none.
    """

    def __init__(self, on_failure: Callable[[Exception], None], harmless: bool) -> None:
        super().__init__()
        self._on_failure, self._harmless = on_failure, harmless

    def follow(self, owner: Any, name: str, after: Hook | None = None, before: Hook | None = None) -> None:
        """Call `before(*arguments)` and `after(result, *arguments)`. It is cheaper than `wrap`, for every forward."""
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                if before is not None and self.active:
                    before(*args, **kwargs)
            except Exception as error:
                self._fail(error)
            result = original(*args, **kwargs)
            try:
                if after is not None and self.active:
                    after(result, *args, **kwargs)
            except Exception as error:
                self._fail(error)
            return result

        _check_fit(original, before, 0)
        _check_fit(original, after, 1)
        self._replace(owner, name, original, wrapper)

    def widen(self, owner: Any, name: str, also: Callable[[], bool]) -> None:
        """Make a predicate true whenever `also` is. While it is true by itself, this is far cheaper than `wrap`."""
        original = getattr(owner, name)

        def wrapper() -> bool:
            return original() or (self.active and self._call(lambda _: also(), lambda: False, (), {}))

        _check_fit(original, also, 0)
        self._replace(owner, name, original, wrapper)

    def _fail(self, error: Exception) -> None:
        self._on_failure(error)
        if not self._harmless:
            raise error
        self.active = False

    def run(self, work: Callable[[], object]) -> None:
        """Do work that no wrapper calls, on the same terms as a hook's."""
        if self.active:
            self._call(lambda original: work(), lambda: None, (), {})

    def _call(self, hook: Hook, original: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        results: list[Any] = []
        engine_errors: list[Exception] = []

        def engine(*args: Any, **kwargs: Any) -> Any:
            try:
                results.append(original(*args, **kwargs))
            except Exception as error:
                engine_errors.append(error)
                raise
            return results[0]

        try:
            return hook(engine, *args, **kwargs)
        except Exception as error:
            if error in engine_errors:
                raise
            self._fail(error)
        if engine_errors:
            raise engine_errors[0]
        return results[0] if results else original(*args, **kwargs)

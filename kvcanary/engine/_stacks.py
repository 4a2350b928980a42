"""Where in the engine's code something happened."""

import linecache
import os
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

import numpy
import torch

Stack = list[tuple[CodeType, int]]  # with the line, innermost first

_PACKAGE = Path(__file__).parents[1]
_DRIVER = str(Path(__file__).with_name("_driver.py"))
_SHOWN = 5


@cache
def is_engines(filename: str) -> bool:
    """Whether a file can be the engine's: it is not kvcanary's, torch's, NumPy's or Python's own."""
    path = Path(filename)
    if path.is_relative_to(_PACKAGE):
        return path.is_relative_to(_PACKAGE / "simulator") or path.name == "_bookkeeper.py"
    standard = path.is_relative_to(sysconfig.get_path("stdlib")) and not any("-packages" in p for p in path.parts)
    of_a_library = any(path.is_relative_to(library.__path__[0]) for library in (torch, numpy))
    return not (standard or of_a_library or filename.startswith("<frozen"))


def engine_frames(frame: FrameType | None) -> Iterable[FrameType]:
    """From `frame` outwards, as far as the driver's call."""
    while frame is not None and (filename := frame.f_code.co_filename) != _DRIVER:
        if is_engines(filename):
            yield frame
        frame = frame.f_back


def stack_of(frame: FrameType | None) -> Stack:
    return [(each.f_code, each.f_lineno) for each in engine_frames(frame)]


def stack_of_error(error: BaseException) -> Stack:
    stack, step = [], error.__traceback__
    while step is not None:
        if is_engines(step.tb_frame.f_code.co_filename):
            stack.append((step.tb_frame.f_code, step.tb_lineno))
        step = step.tb_next
    return stack[::-1]


def place(frame: tuple[CodeType, int]) -> str:
    code, line = frame
    path = code.co_filename.rpartition(f"-packages{os.sep}")[2].removeprefix(os.getcwd() + os.sep)
    return f"{path}:{line} in {code.co_name}"


def source_line(frame: tuple[CodeType, int]) -> str:
    code, line = frame
    return linecache.getline(code.co_filename, line).strip()


def stack_lines(stack: Stack) -> list[str]:
    return [f"      {place(frame)}: {source_line(frame)}".removesuffix(": ") for frame in stack[:_SHOWN]]

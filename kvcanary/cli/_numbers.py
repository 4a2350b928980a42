"""Reads the numbers of options, and writes those of summaries."""

import argparse
import math


def positive_seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")


def positive_count(text: str) -> int:
    if text.isdecimal() and 0 < int(text) <= 10**12:
        return int(text)
    raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 10^12, got {text!r}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"

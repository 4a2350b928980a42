"""Results for one GPU model, as versioned JSON. pytest-benchmark's own store is keyed by OS and Python, not by GPU."""

import json
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

FORMAT, VERSION = "kvcanary-baseline", 1


def path_for(folder: Path) -> Path:
    return folder / (re.sub(r"[^A-Za-z0-9]+", "-", torch.cuda.get_device_name()) + ".json")


def _rounded(value: object) -> object:
    return float(f"{value:.4g}") if isinstance(value, float) else value


@dataclass
class Baseline:
    path: Path
    results: dict[str, dict]

    @classmethod
    def load(cls, path: Path, missing_ok: bool = False) -> "Baseline":
        if not path.exists():
            if missing_ok:
                return cls(path, {})
            raise ValueError(f"there is no baseline {path}: make one with --save-baseline")
        try:
            document = json.loads(path.read_bytes())
            if (document["format"], document["version"]) != (FORMAT, VERSION):
                raise ValueError(f"expected {FORMAT} version {VERSION}")
            if not all(0 < result["median_us"] < float("inf") for result in document["results"].values()):
                raise ValueError("a median is not a positive number")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a baseline that this version reads: {error!r}") from None
        return cls(path, document["results"])

    def judge(self, name: str, median_us: float, tolerance: float) -> str | None:
        """What is wrong with this result, if anything."""
        if name not in self.results:
            return f"{name} has no baseline in {self.path.name}: add it with --save-baseline"
        before = self.results[name]["median_us"]
        if median_us > before * (1 + tolerance):
            return f"{name} takes {median_us:.1f} us, {median_us / before - 1:.0%} over its baseline of {before:.1f}"
        return None

    def save(self, results: dict[str, dict]) -> None:
        """Replace the results that were measured, and keep the others."""
        import triton

        rounded = {name: {key: _rounded(value) for key, value in result.items()} for name, result in results.items()}
        document = {
            "format": FORMAT,
            "version": VERSION,
            "gpu": torch.cuda.get_device_name(),
            "software": {"python": platform.python_version(), "torch": torch.__version__, "triton": triton.__version__},
            "results": dict(sorted((self.results | rounded).items())),
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(document, indent=1) + "\n")

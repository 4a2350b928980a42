"""What the switch costs an operator: python benchmarks/live_server.py URL -- vllm serve MODEL --port 8000.

It starts the command several times with the switch and without, in turns, since start-ups differ more than the switch
costs. Give the server a pool of a fixed size, or its memory will be the same either way. It takes SGLang's command
too, and --rival='--kv-canary raise' then adds a side with SGLang's own canary.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil

from kvcanary.serving import status_files
from kvcanary.strategies._servers.client import NO_ANSWER, ServerClient

PLAIN, GUARDED = "No canary", "kvcanary"
_PATIENCE = 1800
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1"}

Figures = dict[str, float]


class Load(NamedTuple):
    """Each client sends its next request as soon as its last is answered."""

    clients: int
    prompt_tokens: int
    new_tokens: int
    turns: int

    def __str__(self) -> str:
        return f"{self.clients} x {self.prompt_tokens} + {self.new_tokens}"


LOADS = [Load(1, 128, 128, 16), Load(64, 512, 128, 3), Load(256, 128, 128, 2)]
# This also spends recomputation's opening allowance, as a server does in its first minute.
WARM_UP = [Load(64, 512, 4, 4), Load(256, 128, 4, 1), Load(1, 128, 4, 24)]


class Traffic:
    """Each side gets the same prompts, and none of them twice."""

    def __init__(self, server: ServerClient) -> None:
        self._server, self._random = server, random.Random(0)
        self._model = json.loads(server.page("/v1/models", _PATIENCE) or "")["data"][0]["id"]

    def measure(self, load: Load) -> Figures:
        began = time.perf_counter()
        answers = asyncio.run(self._serve(load))
        tokens_a_second = len(answers) * load.new_tokens / (time.perf_counter() - began)
        first = np.percentile([times[1] - times[0] for times in answers], [50, 99]) * 1e3
        between = np.percentile(np.concatenate([np.diff(times[1:]) for times in answers]), [50, 99]) * 1e3
        return {
            f"{load}: tokens a second": tokens_a_second,
            f"{load}: ms to the first token, median": first[0],
            f"{load}: ms to the first token, 99th percentile": first[1],
            f"{load}: ms between tokens, median": between[0],
            f"{load}: ms between tokens, 99th percentile": between[1],
        }

    async def _serve(self, load: Load) -> list[list[float]]:
        async def client() -> list[list[float]]:
            return [await self._ask(session, load) for _ in range(load.turns)]

        async with self._server.session() as session, asyncio.timeout(_PATIENCE):
            return list(itertools.chain(*await asyncio.gather(*(client() for _ in range(load.clients)))))

    async def _ask(self, session: aiohttp.ClientSession, load: Load) -> list[float]:
        """When the request was sent, and when each piece of its answer came."""
        body = {"model": self._model, "prompt": self._random.choices(range(8, 200), k=load.prompt_tokens)}
        body |= {"max_tokens": load.new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        times, ending = [time.perf_counter()], None
        async with self._server.asking(session, "/v1/completions", body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                    ending = json.loads(line.removeprefix(b"data:"))["choices"][0]["finish_reason"]
        assert ending == "length", f"an answer ended with {ending!r}"
        return times


def is_up(server: ServerClient) -> bool:
    with suppress(*NO_ANSWER):
        return server.page("/health", 10) is not None
    return False


@contextmanager
def serving(command: list[str], variables: dict[str, str], server: ServerClient) -> Iterator[psutil.Process]:
    assert not is_up(server), f"something already serves at {server.url}"
    child = psutil.Popen(command, env=os.environ | _OFFLINE | variables, stdout=sys.stderr, start_new_session=True)
    try:
        deadline = time.monotonic() + _PATIENCE
        while not is_up(server):
            assert child.poll() is None, "the server ended as it started"
            assert time.monotonic() < deadline, "the server did not start in time"
            time.sleep(0.1)
        yield child
    finally:
        family = [child, *child.children(recursive=True)] if child.poll() is None else []
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        psutil.wait_procs(family, timeout=30)  # a GPU's memory is free only once they have gone


def memory(process: psutil.Process) -> Figures:
    family = [process, *process.children(recursive=True)]
    figures = {"MiB on the host": sum(each.memory_full_info().pss for each in family) / 2**20}
    if shutil.which("nvidia-smi"):
        used = subprocess.check_output(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"])
        figures["MiB on the GPUs"] = sum(map(float, used.split()))
    return figures


def one_start_up(
    side: str, command: list[str], server: ServerClient, warm_up: list[Load], loads: list[Load]
) -> Figures:
    folder = status_files.new_folder()
    variables = {"KVCANARY": "log" if side == GUARDED else "", status_files.VARIABLE: str(folder)}
    began = time.perf_counter()
    try:
        with serving(command, variables, server) as process:
            figures, traffic = {"Seconds to start": time.perf_counter() - began}, Traffic(server)
            for load in warm_up:
                traffic.measure(load)
            for load in loads:
                figures |= traffic.measure(load)
            check_workers(side, folder)
            return figures | memory(process)
    finally:
        status_files.remove_folder(folder)


def check_workers(side: str, folder: Path) -> None:
    workers = status_files.statuses(folder)
    assert bool(workers) == (side == GUARDED), workers
    assert all(each.attached and not (each.failure or each.violations) for each in workers), workers


def table(results: dict[str, list[Figures]]) -> str:
    """Each start-up is set against the plain one of the same turn."""
    others, plain = [side for side in results if side != PLAIN], results[PLAIN]
    rows = [["", PLAIN, *others], ["---"] * (2 + len(others))]
    for name in plain[0]:
        rows.append([name, f"{np.median([each[name] for each in plain]):,.1f}"])
        for side in others:
            changes = [ours[name] / theirs[name] - 1 for ours, theirs in zip(results[side], plain, strict=True)]
            rows[-1].append(f"{np.median(changes):+.1%} ({min(changes):+.1%} to {max(changes):+.1%})")
    # The true median lies outside the range of n samples only if all n fall on one side of it.
    confidence = 1 - 2 ** (1 - len(plain))
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", f"Each range holds the true median change with a confidence of {confidence:.0%}."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", type=ServerClient)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--start-ups", type=int, default=6, help="of each side")
    parser.add_argument("--rival", metavar="FLAGS", help="another side, which has these flags and no kvcanary")
    parser.add_argument("--tiny", action="store_true", help="a few tokens, to try the script out")
    arguments = parser.parse_args()
    sides = {PLAIN: arguments.command, GUARDED: arguments.command}
    if arguments.rival:
        sides[arguments.rival] = arguments.command + shlex.split(arguments.rival)
    warm_up, loads = ([], [Load(2, 16, 4, 1)]) if arguments.tiny else (WARM_UP, LOADS)
    results, names = {side: list[Figures]() for side in sides}, list(sides)
    for turn in range(arguments.start_ups):
        for side in names[turn % len(names) :] + names[: turn % len(names)]:
            results[side].append(one_start_up(side, sides[side], arguments.url, warm_up, loads))
            print(side, json.dumps(results[side][-1]), flush=True)
    print(table(results))


if __name__ == "__main__":
    main()

"""What a run against a live server found, reached and left unchecked: as sentences, and as JSON."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kvcanary.serving.traffic import UNTIL_IDLE, VOCAB_SIZE, TimedRequest
from kvcanary.strategies.campaigns import LiveServer, ServerFinding, ServerResults, themes_for

from ._numbers import counted
from ._server_process import ServerProcess

FORMAT, VERSION = "kvcanary-server-verdict", 1
_REQUESTS_SHOWN = 12
_MORE_TIME = "give it more --seconds or --cases"
# Each situation, and what a server of each engine needs for it. Those with no entry need only time.
_NEEDS: dict[str, dict[str, str]] = {
    "prefix_hit": {"vllm": "add --enable-prefix-caching", "sglang": "leave out --disable-radix-cache"},
    "chunked_prefill": {"vllm": "lower --max-num-batched-tokens", "sglang": "lower --chunked-prefill-size"},
    "eviction": {"vllm": "lower --kv-cache-memory-bytes", "sglang": "lower --max-total-tokens"},
    "preemption": {"vllm": "lower --kv-cache-memory-bytes", "sglang": "lower --max-total-tokens"},
    "batch": {"vllm": "raise --max-num-seqs", "sglang": "raise --max-running-requests"},
    "cancel": {},
    "salt": {},
    "samples": {},
    "adapter": {"vllm": "add --enable-lora --lora-modules NAME=PATH", "sglang": "add --lora-paths NAME=PATH"},
    "speculation": {"vllm": "add --speculative-config", "sglang": "add --speculative-algorithm"},
    "load": {"vllm": "add --kv-transfer-config, with a small pool", "sglang": "add --enable-hierarchical-cache"},
}


@dataclass
class ServerVerdict:
    server: LiveServer
    process: ServerProcess | None
    results: ServerResults
    seed: int | None = None  # None for a replay
    is_open: bool = False  # whether the server ever came up
    found_control: bool | None = None  # None if none was planted
    why_none: str | None = None  # or, after a finding, why the run was cut short
    log: Path | None = None

    def describe_server(self) -> str:
        size, engine = self.server.size, self.server.counts.info("engine")
        return (
            f"{engine} serves {self.server.model.name}, with {counted(size.adapters, 'adapter')}. Its pool holds "
            f"{size.pool_tokens:,} tokens in pages of {size.page_size}, and a step "
            f"{counted(size.max_running, 'request')} or {size.chunk_size:,} tokens."
        )

    @property
    def _reached(self) -> dict[str, int]:
        return {name: self.server.tally.reached[name] for name in _NEEDS if self.server.tally.reached[name]}

    @property
    def _not_reached(self) -> dict[str, str]:
        """With how to reach each."""
        return {name: self._how_to_reach(name) for name in _NEEDS if self.is_open and name not in self._reached}

    def _how_to_reach(self, situation: str) -> str:
        server, cases = self.server, self.results.cases
        if self.seed is None:
            return "the cases do not get there on this server"
        flag = _NEEDS[situation].get(server.model.engine)
        if flag is None or (situation == "adapter" and server.size.adapters):
            return _MORE_TIME
        if situation not in ("eviction", "preemption"):
            return flag
        if situation == "eviction" and not server.tally.reached["prefix_hit"]:
            return self._how_to_reach("prefix_hit")
        can_fill = server.size.can_be_crowded if situation == "preemption" else server.size.can_be_flooded
        if not can_fill:
            return f"no traffic can fill a pool of {server.size.pool_tokens:,} tokens: {flag}"
        if not cases["crowd" if situation == "preemption" else "flood"]:
            return (
                f"the run ended before it filled a pool of {server.size.pool_tokens:,} tokens: {_MORE_TIME}, or {flag}"
            )
        return f"{_MORE_TIME}, or {flag}"

    @property
    def _not_checked(self) -> list[str]:
        if not self.is_open:
            return []
        server, process = self.server, self.process
        gaps = list(server.counts.by("not_checked", "what"))
        gaps += [
            f"{counted(count, 'request')} {why}: not recomputed" for why, count in server.tally.passed_over.items()
        ]
        gaps += [
            f"{counted(count, 'request')} refused with {why}" for why, count in server.tally.refusals.most_common(3)
        ]
        if waiting := server.counts.total("recomputations_pending"):
            gaps.append(f"{counted(waiting, 'request')} still waiting: not recomputed")
        if server.tally.requests_cut:
            gaps.append(
                f"the ends of {counted(server.tally.requests_cut, 'request')}, cut to {server.size.longest:,} tokens"
            )
        themes = [] if self.seed is None else themes_for(server.size)
        if unsent := [each for each in themes if not self.results.cases[each]]:
            gaps.append(f"traffic of these themes, which the run did not get to: {', '.join(unsent)}")
        if process and process.refused_tracking:
            gaps.append(f"allocations and frees, since {process.refused_tracking}")
        if process and (off := [name for name in ("poison", "check_unowned") if not process.options.get(name)]):
            gaps.append(f"what {' or '.join(off)} would find, unless --option turns it on")
        if not process:
            gaps.append("that the server's checks find a fault: a control is planted only if kvcanary starts it")
            if earlier := server.first_counts.total("violations_total"):
                gaps.append(f"{counted(earlier, 'violation')} from before this run")
        return [*gaps, f"images, sounds, chat templates and token ids from {VOCAB_SIZE} up, which no prompt has"]

    @property
    def _outcome(self) -> str:
        return "found" if self.results.findings else "no verdict" if self.why_none else "clean"

    def to_dict(self, replay_command: Callable[[Path], str]) -> dict[str, Any]:
        server = self.server
        facts = None
        if self.is_open:
            facts = {"engine": server.counts.info("engine"), "model": server.model.name, **asdict(server.size)}
        findings = [
            {
                "causes": list(each.failure.causes),
                "message": each.failure.message,
                "requests": len(each.traffic.requests),
                "tries": each.tries,
                "recurrences": each.recurrences,
                "file": each.file and str(each.file),
                "log": self.log and str(self.log),
                "replay": each.file and replay_command(each.file),
            }
            for each in self.results.findings
        ]
        return {
            "format": FORMAT,
            "version": VERSION,
            "verdict": self._outcome,
            "why": self.why_none,
            "server": facts,
            "seed": self.seed,
            "seconds": round(self.results.seconds, 1),
            "cases": self.results.cases.total(),
            "requests": server.tally.requests_sent,
            "checked": dict(server.tally.work),
            "reached": self._reached,
            "not_reached": self._not_reached,
            "not_checked": self._not_checked,
            "control": {None: "not planted", True: "found", False: "missed"}[self.found_control],
            "findings": findings,
        }

    def lines(self, replay_command: Callable[[Path], str]) -> Iterator[str]:
        if self.server.tally.requests_sent:
            yield from self._coverage()
        for finding in self.results.findings:
            yield from _describe_finding(finding)
            if self.log:
                yield f"The server's log is {self.log}."
            if finding.file and self.seed is not None:
                yield f"To run it again: {replay_command(finding.file)}"
        sent = counted(self.results.cases.total(), "case" if self.seed is not None else "replay")
        if self.results.findings:
            cut_short = f" The run was cut short: {self.why_none}" if self.why_none else ""
            yield f"\n{counted(len(self.results.findings), 'finding')} in {sent}.{cut_short}"
        elif self.why_none:
            yield f"\nNo verdict: {self.why_none}{'' if chr(10) in self.why_none else '.'}"
        else:
            yield f"\nClean: {sent}, no finding.{' The control fault was found.' if self.found_control else ''}"

    def _coverage(self) -> Iterator[str]:
        work = self.server.tally.work
        yield (
            f"\nSent {counted(self.server.tally.requests_sent, 'request')}. The server checked "
            f"{counted(work['steps'], 'step')}, and recomputed {counted(work['requests_recomputed'], 'request')}."
        )
        yield f"Reached: {', '.join(f'{name} {count:,}' for name, count in self._reached.items()) or 'nothing'}."
        if self.seed is None or self.results.findings:  # advice is for a search that could have gone further
            yield f"Not reached: {', '.join(self._not_reached) or 'nothing'}."
        else:
            yield from (f"Not reached: {name}: {advice}." for name, advice in self._not_reached.items())
        yield from (f"Not checked: {gap}." for gap in self._not_checked)


def _describe_finding(finding: ServerFinding) -> Iterator[str]:
    requests = finding.traffic.requests
    yield f"\nFAILED: {', '.join(finding.failure.causes)}" + (f" ({finding.file})" if finding.file else "")
    yield from (f"  {_describe_request(request)}" for request in requests[:_REQUESTS_SHOWN])
    if more := len(requests[_REQUESTS_SHOWN:]):
        yield f"  and {more} more"
    yield finding.failure.message
    if finding.tries:
        where = ", on a fresh server" if finding.is_confirmed_afresh else ""
        tries = "1 try" if finding.tries == 1 else f"{finding.tries} tries"
        yield f"It came back in {finding.recurrences} of {tries}{where}."
    else:
        yield "It was not sent again, so how often it comes back is not known."


def _describe_request(request: TimedRequest) -> str:
    passages = [
        f"{'answer' if each.is_answer else 'text'}{each.text}[{each.start}:{each.start + each.length}]"
        for each in request.prompt
    ]
    prompt = " + ".join(passages if len(passages) <= 6 else [*passages[:5], "..."])
    wait = "once all are answered" if request.wait == UNTIL_IDLE else f"after {counted(request.wait, 'step')}"
    hang_up = f"hangs up {counted(request.hang_up_steps, 'step')} after {counted(request.hang_up_tokens or 0, 'token')}"
    facts = {
        wait: request.wait > 0,
        prompt: True,
        counted(request.new_tokens, "new token"): True,
        f"salt {request.salt}": request.salt is not None,
        f"adapter {request.adapter}": request.adapter is not None,
        f"{request.samples} samples": request.samples > 1,
        "may stop early": request.may_stop,
        hang_up: request.hang_up_tokens is not None,
    }
    return f"request{request.id}: {', '.join(text for text, applies in facts.items() if applies)}"

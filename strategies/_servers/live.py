"""A guarded server under test: connects to it, sends it traffic, and reads from its counts what that did."""

import json
import operator
import secrets
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from kvcanary import validation
from kvcanary.serving.status_files import NO_VERDICT_ON_A_SUSPECT, UNCLEARED_SUSPECTS
from kvcanary.serving.traffic import VOCAB_SIZE, Passage, ServerTraffic, TimedRequest

from .client import NO_ANSWER, Reply, ServedModel, ServerClient
from .counts import ServerCounts, TrafficTally
from .editing import fitted
from .traffic import ServerSize

CRASH, HANG, FAILED_REQUEST = "crash", "hang", "failed request"
DEFAULT_PATIENCE, DEFAULT_STARTUP = 60.0, 1800.0
_STALE_SECONDS = 1.5  # a worker saves its status at least once a second
_DYING_SECONDS = 5  # an engine's front may outlive its workers by this long
_CONTROL_TRIES = 12
_SIZES = {
    "page_size": "page_tokens",
    "chunk_size": "max_step_tokens",
    "pool_tokens": "pool_tokens",
    "max_running": "max_requests",
    "max_seq_len": "context_tokens",
}


class ServerCommand(Protocol):
    """The command that runs a server, if kvcanary starts it."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def how_it_ended(self) -> str | None:
        """None while it runs."""

    def why_unguarded(self) -> str | None:
        """What a worker says, if one has failed."""

    def gap(self) -> str | None:
        """Why `kvcanary run` would have no verdict if the command ended now."""

    def drop_refused_check(self) -> bool:
        """Whether the engine has refused a check that the user did not ask for. The next start goes without it."""

    def metrics(self) -> Iterable[Any]:
        """Prometheus families. They come from its workers' status files, since an engine may serve no `/metrics`."""

    def new_incidents(self) -> list[str]:
        """The text of each since the last call."""

    def ask_for_a_fault(self) -> None: ...


@dataclass(frozen=True)
class ServerFailure:
    causes: tuple[str, ...]  # the reasons of its incidents, or else one of the three above
    message: str

    @property
    def stops_the_server(self) -> bool:
        return self.causes[0] in (CRASH, HANG, FAILED_REQUEST)

    def resembles(self, other: "ServerFailure") -> bool:
        """One fault may be caught by several checks, and a crash may first show as a failed request."""
        return self.stops_the_server == other.stops_the_server


@dataclass(frozen=True)
class ControlOutcome:
    is_planted: bool
    traffic: ServerTraffic  # the last that was sent for it
    failure: ServerFailure | None

    @property
    def is_found(self) -> bool:
        return self.is_planted and self._has_changed_kv

    @property
    def other_failure(self) -> ServerFailure | None:
        """One of the server's own, which came before the fault could be planted."""
        return None if self.is_planted or self._has_changed_kv else self.failure

    @property
    def _has_changed_kv(self) -> bool:
        return self.failure is not None and "KV_CHANGED" in self.failure.causes


def short_request(new_tokens: int) -> ServerTraffic:
    return ServerTraffic((TimedRequest(0, (Passage(0, 0, 5),), new_tokens),), secrets.randbits(32))


class LiveServer:
    """Call `open`, and then `play` as often as needed. Whatever leaves the run with no verdict raises ValueError."""

    model: ServedModel
    size: ServerSize

    def __init__(
        self,
        client: ServerClient,
        command: ServerCommand | None = None,
        patience: float = DEFAULT_PATIENCE,
        startup: float = DEFAULT_STARTUP,
    ) -> None:
        self.client, self.command, self._patience, self._startup = client, command, patience, startup
        self.first_counts = self.counts = ServerCounts()  # since it last started, and the latest
        self.tally = TrafficTally()
        self.is_settled = True  # whether all that it was sent has been checked
        self._step_seconds, self._has_broken = 0.0, False
        self._finished = 0  # the requests that its counts included when it last settled
        self._why_stopped: str | None = None  # if a last look has shown that it no longer serves, or no longer checks

    # Starting

    def open(self) -> None:
        if self.command:
            self._start(self.command)
        elif not self._is_listening():
            raise validation.error(
                f"nothing listens at {self.client.url}: start the server, or give its command after --"
            )
        try:
            self.first_counts = self.counts = self._read_counts()
            self._finished, self._has_broken = self.counts.finished_requests, False
            self._require_a_guard()
            self._ask_what_it_serves()
        except NO_ANSWER as error:
            raise validation.error(
                f"{self.client.url} does not answer as a server does: {type(error).__name__}"
            ) from None
        self._warm_up()

    def restart(self) -> bool:
        """False if the server is not ours to restart."""
        if self.command:
            self.command.stop()
            self.open()
        return self.command is not None

    def _is_listening(self) -> bool:
        with suppress(OSError), socket.create_connection((self.client.host, self.client.port), timeout=10):
            return True
        return False

    def _start(self, command: ServerCommand) -> None:
        if self._is_listening():
            raise validation.error(
                f"something already listens at {self.client.url}: choose a free port, or leave the command out"
            )
        command.start()
        deadline = time.monotonic() + self._startup
        while not (is_up := self._is_up()) or command.why_unguarded():
            if command.drop_refused_check():
                command.stop()
                command.start()
            elif why := command.why_unguarded():
                raise validation.error(f"the server is not guarded: {why}")
            elif how := command.how_it_ended():
                raise validation.error(f"the server never came up: {how}")
            elif not is_up and time.monotonic() > deadline:
                raise validation.error(
                    f"nothing was served at {self.client.url} within {self._startup:g} s. "
                    "Check that the command uses that port, or give --startup more time"
                )
            time.sleep(0.2)

    def _is_up(self) -> bool:
        with suppress(*NO_ANSWER):
            return self.client.page("/health", min(30, self._startup)) is not None
        return False

    def _read_counts(self) -> ServerCounts:
        if self.command:
            return ServerCounts(self.command.metrics())
        return ServerCounts.of_page(self.client.page("/metrics", self._patience) or "")

    def _require_a_guard(self) -> None:
        workers = self.counts.by("guarded", "worker")
        if not workers and self.command:
            raise validation.error(
                "the server is not guarded: no worker loaded kvcanary. Install it in the engine's environment, and "
                "leave it among the engine's plugins"
            )
        if not workers:
            raise validation.error(
                "the server is not guarded: its /metrics has no kvcanary_guarded. Start it with `kvcanary run`, and "
                "SGLang with --enable-metrics; or give its command after --"
            )
        if unguarded := [worker for worker, is_guarded in workers.items() if not is_guarded]:
            why = (self.command and self.command.why_unguarded()) or f"see the log of {unguarded[0]}"
            raise validation.error(f"the server is not guarded: {why}")

    def _json(self, path: str) -> Any:
        return json.loads(self.client.page(path, self._patience) or "null")

    def _ask_what_it_serves(self) -> None:
        engine = self.counts.info("engine").partition(" ")[0]
        sizes: dict[str, Any] = {field: self.counts.least(name) for field, name in _SIZES.items()}
        if engine not in ("vllm", "sglang") or None in sizes.values():
            raise validation.error(
                "the server does not say how large it is: it needs vLLM or SGLang, and this kvcanary"
            )
        if (self.counts.least("vocabulary_tokens") or VOCAB_SIZE) < VOCAB_SIZE:
            raise validation.error(f"the model's vocabulary must have at least {VOCAB_SIZE} tokens")
        try:
            cards = self._json("/v1/models")["data"]
            name = next(card["id"] for card in cards if not card.get("parent"))
            adapters = tuple(card["id"] for card in cards if card.get("parent"))
            has_openai_api = engine != "sglang" or not self._json("/server_info")["skip_tokenizer_init"]
        except (json.JSONDecodeError, LookupError, TypeError, AttributeError, StopIteration):
            raise validation.error("the server does not list its models as vLLM and SGLang do") from None
        self.model = ServedModel(engine, name, adapters, has_openai_api)
        self.size = ServerSize(**sizes, adapters=len(adapters), reserves_new_tokens=engine == "sglang")

    def _warm_up(self) -> None:
        """The first request may compile kernels, and the second is timed. The next `play` reports what they caused."""
        for patience, steps in ((self._startup if self.command else self._patience, 2), (self._patience, 8)):
            began = time.monotonic()
            (reply,) = self.client.send(short_request(steps), self.model, 0, patience).values()
            if why := reply.refusal or reply.failure or (reply.is_stuck and f"no token came for {patience:g} s"):
                raise validation.error(f"the server cannot answer a plain request of five tokens: {why}")
            self._step_seconds = (time.monotonic() - began) / (steps + 1)
        counts = self._settled_counts(2)
        if counts is None or counts.total("steps_total") <= self.counts.total("steps_total"):
            raise validation.error(f"{self.client.url} answers requests, but no guarded worker has checked them")
        self._finished = counts.finished_requests

    # Playing

    def play(self, traffic: ServerTraffic) -> ServerFailure | None:
        """Send it, and wait until the server has checked it. A request that is too long for this server is cut."""
        sent = fitted(traffic, self.size.longest)
        self.tally.requests_cut += sum(map(operator.ne, sent.requests, traffic.requests))
        replies = self.client.send(sent, self.model, self._step_seconds, self._patience)
        self.tally.requests_sent += len(replies)
        self.tally.reached["samples"] += sum(len(reply.ended) > 1 for reply in replies.values())
        self.tally.refusals.update(reply.refusal for reply in replies.values() if reply.refusal)
        broken = self._failure_among(replies)
        before = self.counts
        counts = self._settled_counts(sum(len(each.ended) for each in replies.values()), waits=broken is None)
        if counts is not None:
            self._take_in(counts)
        broken = broken or self._failure_after_answering(counts)
        self._has_broken = broken is not None
        if found := self._incidents_since(before):
            return found if broken is None else replace(found, message=f"{found.message}\n{broken.message}")
        if broken is None:
            self._require_a_guard()
        return broken

    def _take_in(self, counts: ServerCounts) -> None:
        self.tally.add_growth(self.counts, counts)
        self.counts, self._finished = counts, counts.finished_requests

    def _failure_after_answering(self, counts: ServerCounts | None) -> ServerFailure | None:
        if counts is None:
            return self._as_a_crash_if_dead(ServerFailure((HANG,), "The server's /metrics no longer answers."))
        if self.command and (how := self.command.how_it_ended()):
            return ServerFailure((CRASH,), f"The server has died: {how}")
        # A server that was already running may have other clients.
        if self.command and not self.is_settled and (running := counts.total("requests_running")):
            message = (
                f"{self._patience:g} s after every client had left, the server still ran {running} of their requests."
            )
            return ServerFailure((HANG,), message)
        return None

    def _failure_among(self, replies: dict[int, Reply]) -> ServerFailure | None:
        if failed := [
            f"The server failed request {id_}: {each.failure}." for id_, each in replies.items() if each.failure
        ]:
            return self._as_a_crash_if_dead(ServerFailure((FAILED_REQUEST,), failed[0]))
        if stuck := [str(number) for number, reply in replies.items() if reply.is_stuck]:
            message = f"No token came for {self._patience:g} s, and these requests never ended: {', '.join(stuck)}."
            advice = "If the server is only slow, give --patience more time."
            return self._as_a_crash_if_dead(ServerFailure((HANG,), f"{message} {advice}"))
        return None

    def _as_a_crash_if_dead(self, failure: ServerFailure) -> ServerFailure:
        deadline = time.monotonic() + min(_DYING_SECONDS, self._patience)
        while not (how := self._how_it_died()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return ServerFailure((CRASH,), f"{failure.message}\nThe server has died: {how}") if how else failure

    def _how_it_died(self) -> str | None:
        if self.command:
            return self.command.how_it_ended()
        return None if self._is_listening() else "nothing listens at its address."

    def _settled_counts(self, answered: int, waits: bool = True) -> ServerCounts | None:
        """Once the server has checked and recomputed all that it was sent. None if its counts cannot be read.

        Counts that show nothing left to do may be old. They are trusted if they include the `answered` requests, or
        have stood still for longer than they can lag.
        """
        expected, patience = self._finished + answered, max(self._patience, 2 * _STALE_SECONDS) if waits else 0
        last, began = self.counts, time.monotonic()
        changed_at = advanced_at = began
        while True:
            try:
                counts = self._read_counts()
            except NO_ANSWER:
                return None
            now = time.monotonic()
            if self.command and counts.work["requests_recomputed"] > last.work["requests_recomputed"]:
                advanced_at = now  # a server with other clients could advance for ever
            if counts != last:
                last, changed_at = counts, now
            is_fresh = counts.finished_requests >= expected or now > changed_at + _STALE_SECONDS
            self.is_settled = counts.is_at_rest(now - changed_at) and is_fresh
            is_gone = self.command is not None and self.command.how_it_ended() is not None
            if self.is_settled or is_gone or now >= advanced_at + patience:
                return counts
            time.sleep(min(0.25, 0.01 + (now - began) / 10))

    def _incidents_since(self, before: ServerCounts) -> ServerFailure | None:
        """Old damage gives new violations whenever it is read or swept, but no new incident."""
        reasons = self.counts.by("incidents_total", "reason") - before.by("incidents_total", "reason")
        if not reasons:
            return None
        texts = self.command.new_incidents() if self.command else []
        message = texts[0] if texts else f"The server counted {', '.join(reasons)}. Its log has the incident."
        more = f"\nThe same traffic gave {reasons.total() - 1} more." if reasons.total() > 1 else ""
        return ServerFailure(tuple(sorted(reasons)), message + more)

    def last_look(self) -> ServerFailure | None:
        """What shows only late: a request whose client hung up may run on, and another rank may report later."""
        time.sleep(_STALE_SECONDS if len(self.counts.by("guarded", "worker")) > 1 else 0)
        refusals, steps = self.tally.refusals.copy(), self.counts.total("steps_total")
        failure = self.play(short_request(2))
        if failure is None and self.counts.total("steps_total") <= steps and self.tally.refusals == refusals:
            failure = self._look_again()
        if refused := self.tally.refusals - refusals:
            self._why_stopped = f"the server refused a plain request of five tokens at the end: {next(iter(refused))}"
        elif self.counts.total("steps_total") <= steps:
            self._why_stopped = "the server still answers requests, but no guarded worker checks them any more"
        return failure

    def _look_again(self) -> ServerFailure | None:
        """A count of steps may lag behind that of the requests."""
        time.sleep(_STALE_SECONDS)
        return self.play(short_request(2))

    def why_not_clean(self, allows_refusals: bool) -> str | None:
        """Why traffic that gave no failure still proves nothing. A search `allows_refusals` of a few requests."""
        refusals, sent = self.tally.refusals, self.tally.requests_sent
        if refusals.total() > (sent // 4 if allows_refusals else 0):
            return f"the server refused {refusals.total()} of {sent} requests: {refusals.most_common(1)[0][0]}"
        if self._why_stopped:
            return self._why_stopped
        if self.counts.total("violations_total") > self.first_counts.total("violations_total"):
            return "the server keeps finding damage from before this run: restart it"
        if self.tally.passed_over.keys() & UNCLEARED_SUSPECTS:
            return NO_VERDICT_ON_A_SUSPECT
        if self.command and (gap := self.command.gap()):
            return gap
        if not self.is_settled:
            return f"the server had not finished its checks after {self._patience:g} s. It may have other clients"
        return None

    def recover(self) -> bool:
        """Whether it can take more traffic. Ours is restarted after a crash, a hang or a failed request."""
        if not self._has_broken or self.restart():
            return True
        return self._is_listening() and self.play(short_request(1)) is None

    def plant_a_fault(self, command: ServerCommand) -> ControlOutcome:
        """Have one bit of a running request's KV flipped. This damages the cache, so it comes last."""
        searched, self.tally = self.tally, TrafficTally()  # the control is no part of what was searched
        try:
            command.ask_for_a_fault()
            for _ in range(_CONTROL_TRIES):
                failure = self.play(traffic := short_request(6))
                if is_planted := bool(self.tally.reached["planted_fault"]):
                    failure = failure or self.last_look()
                if failure or is_planted:
                    break
            return ControlOutcome(is_planted, traffic, failure)
        finally:
            self.tally = searched


def check_server(traffic: ServerTraffic, url: str) -> None:
    """Send `traffic` to the guarded vLLM or SGLang server at `url`, and raise AssertionError if that goes wrong.

    A server that cannot give a verdict, such as an unguarded one, raises ValueError. The API key, if it needs one, is
    read from `KVCANARY_API_KEY`.
    """
    validation.instance("traffic", traffic, ServerTraffic)
    server = LiveServer(ServerClient(url))
    server.open()
    if failure := server.play(traffic) or server.last_look():
        raise AssertionError(failure.message)
    if why := server.why_not_clean(allows_refusals=False):
        raise validation.error(why)

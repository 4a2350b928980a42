"""Speaks HTTP to one server. It follows no redirect and uses no proxy, so nothing goes to any other address."""

import asyncio
import errno
import json
import os
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from kvcanary import validation
from kvcanary.serving.traffic import VOCAB_SIZE, ServerTraffic, TimedRequest

API_KEY = "KVCANARY_API_KEY"
_STOP_TOKENS = list(range(2, VOCAB_SIZE, 4))
_FAVOURED_TOKENS = {str(token): 100 for token in range(192, 224)}  # tokenizers put their special tokens at either end
_MOST_BYTES = 64 << 20  # of a page, or of one line of a stream
_BUSY = (429, 503)
# What a server that has died, or is not a server of this kind, makes the client raise.
NO_ANSWER = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ConnectionError)


def _api_key() -> str:
    return os.environ.get(API_KEY, "").strip()


def without_the_key(text: str) -> str:
    """For all that a server has written. It may repeat the key in an error, or in its log."""
    return text.replace(key, f"${API_KEY}") if (key := _api_key()) else text


def salt_named(number: int) -> str:
    """Salts differ only at their end, so a cache key that cuts them short takes one for another."""
    return f"a-salt-that-kvcanary-made-up-for-its-tenant-number-{number}"


@dataclass(frozen=True)
class ServedModel:
    """How to ask the server for a completion."""

    engine: str  # "vllm" or "sglang"
    name: str
    adapters: tuple[str, ...] = ()
    has_openai_api: bool = True  # SGLang's fails if it has no tokenizer

    def ask(self, request: TimedRequest, prompt: list[int], name: str) -> tuple[str, dict[str, Any]]:
        """The path and the body."""
        adapter = None
        if request.adapter is not None and self.adapters:
            adapter = self.adapters[request.adapter % len(self.adapters)]
        sampling: dict[str, Any] = {"n": request.samples, "temperature": float(request.samples > 1)}
        if request.may_stop:
            sampling["stop_token_ids"] = _STOP_TOKENS
        elif request.steers_from_eos and self.engine == "sglang":
            sampling["logit_bias"] = _FAVOURED_TOKENS
        else:
            sampling["ignore_eos"] = True
        body: dict[str, Any] = {"stream": True, "rid" if self.engine == "sglang" else "request_id": name}
        if request.salt is not None:
            body["cache_salt"] = salt_named(request.salt)
        if adapter and self.engine == "sglang":
            body["lora_path"], adapter = adapter, None
        if not self.has_openai_api:
            sampling["max_new_tokens"] = request.new_tokens
            return "/generate", body | {"input_ids": prompt, "sampling_params": sampling}
        body |= {"model": adapter or self.name, "prompt": prompt, "max_tokens": request.new_tokens}
        return "/v1/completions", body | sampling | {"return_token_ids": True}


@dataclass
class Reply:
    """What came of one request."""

    tokens: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by sample
    ended: set[int] = field(default_factory=set)  # the samples
    refusal: str | None = None  # the server would not take it
    failure: str | None = None  # the server took it, and went wrong
    is_stuck: bool = False

    def take(self, event: Any, request: TimedRequest) -> None:
        """One event of its stream. Raises ValueError for what no healthy server sends."""
        if "error" in event or event.get("object") == "error":
            raise ValueError(f"it sent the error {json.dumps(event.get('error', event))[:500]}")
        if "output_ids" in event:
            # SGLang's own API sends all the tokens so far, unless it is told to send only the new ones. The whole
            # list may have grown since its tokens were counted.
            sample, facts = event.get("index") or 0, event["meta_info"]
            start = max(0, facts["completion_tokens"] - len(event["output_ids"]))
            self.tokens[sample][start:] = event["output_ids"]
            ends = {sample: facts["finish_reason"] and facts["finish_reason"]["type"]}
        else:
            for choice in event["choices"]:
                self.tokens[choice["index"]] += choice.get("token_ids") or []
            ends = {choice["index"]: choice.get("finish_reason") for choice in event["choices"]}
        for sample, reason in ends.items():
            if reason not in (None, "stop", "length"):
                raise ValueError(f"it ended the answer for the reason {reason!r}")
            if sample not in range(request.samples) or len(self.tokens[sample]) > request.new_tokens:
                raise ValueError("it sent more tokens than were asked for")
            if reason:
                self.ended.add(sample)

    @property
    def progress(self) -> int:
        return sum(map(len, self.tokens.values())) + len(self.ended)


class ServerClient:
    """Each call has connections of its own. One that gets no answer raises one of `NO_ANSWER`."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.host, self.port = parts.hostname, parts.port or {"http": 80, "https": 443}[parts.scheme]
            is_plain = parts.scheme in ("http", "https") and self.host and not (parts.query or parts.fragment)
        except (ValueError, KeyError):
            is_plain = False
        if "@" in url:
            raise validation.error(f"the server's address must hold no password: put its API key in {API_KEY}")
        if not is_plain:
            raise validation.error(f"the server's address must be like http://127.0.0.1:8000, got {url!r}")
        self.url = url.strip().rstrip("/").removesuffix("/v1")
        self._key = _api_key()
        if not (self._key.isascii() and self._key.isprintable()):
            raise validation.error(f"{API_KEY} must be one line of ASCII")

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=_MOST_BYTES,
            trust_env=False,
        )

    @asynccontextmanager
    async def asking(
        self, session: aiohttp.ClientSession, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Every request goes through here."""
        method = "GET" if body is None else "POST"
        async with session.request(method, self.url + path, json=body, allow_redirects=False) as response:
            if response.status in (401, 403):
                advice = f"the key in {API_KEY} is wrong" if self._key else f"put its API key in {API_KEY}"
                raise validation.error(f"the server answered {path} with HTTP {response.status}: {advice}")
            if 300 <= response.status < 400:
                raise validation.error(
                    f"the server redirects {path}, and no redirect is followed: give its own address"
                )
            yield response

    def page(self, path: str, seconds: float) -> str | None:
        """None unless the status is 200."""

        async def get() -> str | None:
            async with asyncio.timeout(seconds), self.session() as session, self.asking(session, path) as response:
                return await _text_of(response, _MOST_BYTES) if response.status == 200 else None

        return asyncio.run(get())

    def send(
        self, traffic: ServerTraffic, model: ServedModel, step_seconds: float, patience: float
    ) -> dict[int, Reply]:
        """The replies, by request. If no token comes for `patience` seconds, those that are still open are stuck."""
        return asyncio.run(_Playback(self, traffic, model, step_seconds).run(patience))


async def _text_of(response: aiohttp.ClientResponse, most_bytes: int) -> str:
    data = bytearray()
    while len(data) < most_bytes and (more := await response.content.read(most_bytes - len(data))):
        data += more
    return data.decode(errors="replace")


class _Playback:
    def __init__(self, client: ServerClient, traffic: ServerTraffic, model: ServedModel, step_seconds: float) -> None:
        self._client, self._traffic, self._model, self._step_seconds = client, traffic, model, step_seconds
        self._tag = secrets.token_hex(2)  # an engine refuses an id that it still knows
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._replies: dict[int, Reply] = {}
        self._progress_at = time.monotonic()

    async def run(self, patience: float) -> dict[int, Reply]:
        async with self._client.session() as session:
            sending = asyncio.create_task(self._send_all(session))
            try:
                while not sending.done() and (seconds := self._progress_at + patience - time.monotonic()) > 0:
                    await asyncio.wait([sending], timeout=seconds)
                if sending.done():
                    sending.result()
                for number, reply in self._replies.items():
                    reply.is_stuck = not self._tasks[number].done()
            finally:
                for task in (sending, *self._tasks.values()):
                    task.cancel()
                await asyncio.gather(sending, *self._tasks.values(), return_exceptions=True)
        return self._replies

    async def _send_all(self, session: aiohttp.ClientSession) -> None:
        for request in self._traffic.requests:
            if request.wait and (unanswered := [task for task in self._tasks.values() if not task.done()]):
                await asyncio.wait(unanswered, timeout=request.wait * self._step_seconds)
            self._tasks[request.id] = asyncio.create_task(self._send(session, request))
        await asyncio.gather(*self._tasks.values())

    async def _prompt_of(self, request: TimedRequest) -> list[int]:
        tokens = []
        for passage in request.prompt:
            if passage.is_answer:
                await asyncio.wait([self._tasks[passage.text]])
                tokens += self._replies[passage.text].tokens[0][passage.start : passage.start + passage.length]
            else:
                tokens += passage.made_up(self._traffic.seed)
        return tokens

    async def _send(self, session: aiohttp.ClientSession, request: TimedRequest) -> None:
        # When a client hangs up, SGLang aborts every request whose id begins with that client's. So the tag comes last.
        name = f"kvcanary-request{request.id}-{self._tag}"
        path, body = self._model.ask(request, await self._prompt_of(request), name)
        reply = self._replies[request.id] = Reply()
        hang_up = asyncio.timeout(None)
        try:
            async with hang_up:
                self._consider_hanging_up(request, reply, hang_up)
                async with self._client.asking(session, path, body) as response:
                    await self._read(response, request, reply, hang_up)
        except NO_ANSWER as error:
            if getattr(error, "errno", None) == errno.EMFILE:
                raise validation.error("this traffic needs more open connections than `ulimit -n` allows") from None
            if not hang_up.expired():
                reply.failure = f"the connection broke ({type(error).__name__})"
        reply.refusal, reply.failure = (text and without_the_key(text) for text in (reply.refusal, reply.failure))
        self._progress_at = time.monotonic()

    def _consider_hanging_up(self, request: TimedRequest, reply: Reply, hang_up: asyncio.Timeout) -> None:
        """Half a step later than it says, so that the request has arrived and a forward is in flight."""
        if request.hang_up_tokens is not None and hang_up.when() is None and reply.progress >= request.hang_up_tokens:
            hang_up.reschedule(asyncio.get_running_loop().time() + (request.hang_up_steps + 0.5) * self._step_seconds)

    async def _read(
        self, response: aiohttp.ClientResponse, request: TimedRequest, reply: Reply, hang_up: asyncio.Timeout
    ) -> None:
        if response.status != 200:
            text = f"HTTP {response.status} {await _text_of(response, 500)}"
            if response.status < 500 or response.status in _BUSY:
                reply.refusal = text
            else:
                reply.failure = f"it answered {text}"
            return
        async for line in response.content:
            data = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or data == b"[DONE]":
                continue
            before = reply.progress
            try:
                reply.take(json.loads(data), request)
            except (json.JSONDecodeError, LookupError, TypeError, AttributeError):
                reply.failure = f"it sent an event that cannot be read: {data[:200]!r}"
            except ValueError as error:
                reply.failure = str(error)
            if reply.failure:
                return
            if reply.progress > before:
                self._progress_at = time.monotonic()
            self._consider_hanging_up(request, reply, hang_up)
        if len(reply.ended) < request.samples:
            reply.failure = "it closed the stream before the answer had ended"

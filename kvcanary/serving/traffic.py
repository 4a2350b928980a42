"""The shape of what clients send to a server: lengths, shared prefixes, timing and hang-ups, with no token or salt.

`kvcanary fuzz --server` draws it, a worker saves it with an incident, and `kvcanary replay --server` sends it.
"""

import hashlib
import json
from dataclasses import asdict, dataclass

from ..validation import bounded_field, error, flag, instance

PROPERTY = "server traffic"
VOCAB_SIZE = 256  # every made-up token is below it
MAX_REQUESTS = 1 << 12
MAX_LENGTH = 1 << 21  # of a prompt, of an output, and of a made-up text
MAX_TOKENS = 1 << 25  # of all prompts together
UNTIL_IDLE = 1 << 20  # the longest wait
_MAX_NUMBER = (1 << 32) - 1
_MAX_SAMPLES = 128
_LINE = 256  # tokens of a text that are made at once, so that a late passage costs no more than an early one


@dataclass(frozen=True)
class Passage:
    """`length` tokens of the made-up text number `text`, from its position `start`. Equal passages are equal tokens.

    With `is_answer`, `text` is the id of an earlier request, and the tokens are of the server's answer to that one.
    The request that quotes them waits for that answer to end.
    """

    text: int
    start: int
    length: int
    is_answer: bool = False

    def __post_init__(self) -> None:
        bounded_field("text", self.text, 0, _MAX_NUMBER)
        bounded_field("start", self.start, 0, MAX_LENGTH - 1)
        bounded_field("length", self.length, 1, MAX_LENGTH - self.start)
        flag("is_answer", self.is_answer)

    def made_up(self, seed: int) -> list[int]:
        """Texts whose numbers are neighbours differ at every position. Saved cases rely on this arithmetic."""
        family, shift = divmod(self.text, VOCAB_SIZE)
        lines = range(self.start // _LINE, (self.start + self.length - 1) // _LINE + 1)
        letters = b"".join(hashlib.shake_128(f"{seed} {family} {line}".encode()).digest(_LINE) for line in lines)
        return [(letter + shift) % VOCAB_SIZE for letter in letters[self.start % _LINE :][: self.length]]


@dataclass(frozen=True)
class TimedRequest:
    """One request to a server. Time is counted in the server's steps, so that it means the same on any machine.

    Args:
        id: Unique within the traffic.
        prompt: Its passages, in order.
        new_tokens: How many tokens to continue it by.
        wait: The steps between the request before it and this one. The wait ends early once all are answered.
        salt: Requests with equal numbers have the same cache salt, and None is no salt.
        adapter: Which of the server's adapters it uses, counting from 0. None is the base model.
        samples: How many times over to continue it.
        may_stop: Whether a quarter of the made-up texts' tokens end it early, at a step that no scheduler can foresee.
        steers_from_eos: Whether SGLang gets a logit bias that keeps it from ending early, in place of `ignore_eos`.
            With that, it reserves room for all its new tokens, and so never has to preempt it.
        hang_up_tokens: The client hangs up once this many tokens have come. None is never.
        hang_up_steps: It first lets this many more steps pass. So with 0 tokens, it can hang up during the prefill.
    """

    id: int
    prompt: tuple[Passage, ...]
    new_tokens: int = 1
    wait: int = 0
    salt: int | None = None
    adapter: int | None = None
    samples: int = 1
    may_stop: bool = False
    steers_from_eos: bool = False
    hang_up_tokens: int | None = None
    hang_up_steps: int = 0

    def __post_init__(self) -> None:
        bounded_field("id", self.id, 0, _MAX_NUMBER)
        instance("prompt", self.prompt, tuple)
        for passage in self.prompt:
            instance("a passage of prompt", passage, Passage)
        bounded_field("the length of prompt", self.prompt_len, 1, MAX_LENGTH)
        if self.prompt[0].is_answer:  # which may turn out to be empty
            raise error("a prompt must begin with a made-up passage, and not with an answer")
        bounded_field("new_tokens", self.new_tokens, 1, MAX_LENGTH)
        bounded_field("samples", self.samples, 1, _MAX_SAMPLES)
        flag("may_stop", self.may_stop)
        flag("steers_from_eos", self.steers_from_eos)
        for name in ("wait", "hang_up_steps"):
            bounded_field(name, getattr(self, name), 0, UNTIL_IDLE)
        for name in ("salt", "adapter", "hang_up_tokens"):
            if getattr(self, name) is not None:
                bounded_field(name, getattr(self, name), 0, _MAX_NUMBER)

    @property
    def prompt_len(self) -> int:
        """At most: an answer that it quotes may have ended early."""
        return sum(passage.length for passage in self.prompt)


@dataclass(frozen=True)
class ServerTraffic:
    """What a server's clients send, in order. `seed` chooses the tokens of the made-up texts."""

    requests: tuple[TimedRequest, ...]
    seed: int = 0

    def __post_init__(self) -> None:
        instance("requests", self.requests, tuple)
        bounded_field("the length of requests", len(self.requests), 1, MAX_REQUESTS)
        bounded_field("seed", self.seed, 0, _MAX_NUMBER)
        earlier: set[int] = set()
        for request in self.requests:
            instance("an item of requests", request, TimedRequest)
            if request.id in earlier:
                raise error(f"two requests have the id {request.id}")
            for passage in request.prompt:
                if passage.is_answer and passage.text not in earlier:
                    raise error(f"request {request.id} quotes the answer to {passage.text}, which is not before it")
            earlier.add(request.id)
        bounded_field("the length of all prompts", sum(each.prompt_len for each in self.requests), 1, MAX_TOKENS)

    def as_saved_case(self) -> str:
        """The text of a file that `kvcanary replay` reads. A worker writes it so, since it loads no harness."""
        case = {"type": type(self).__name__, **asdict(self)}
        return json.dumps({"format": "kvcanary-case", "version": 2, "property": PROPERTY, "case": case}) + "\n"

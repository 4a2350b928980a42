"""Writes a server's traffic out as a program that needs only Python's standard library."""

from dataclasses import MISSING, fields
from importlib.resources import files

from kvcanary.serving.traffic import ServerTraffic, TimedRequest


def _line_for(request: TimedRequest) -> str:
    """A call of the script's `Request`, whose fields and defaults are those of `TimedRequest`."""
    passages = [
        f'("{"answer" if each.is_answer else "text"}", {each.text}, {each.start}, {each.length})'
        for each in request.prompt
    ]
    chosen = [
        f"{each.name}={getattr(request, each.name)}"
        for each in fields(request)
        if each.default is not MISSING and getattr(request, each.name) != each.default
    ]
    prompt = f"[{', '.join(passages)}]"
    return f"    Request({', '.join([str(request.id), prompt, *chosen])}),\n"


def script_for(traffic: ServerTraffic) -> str:
    template = files(__package__).joinpath("script.py.txt").read_text()
    requests = "".join(map(_line_for, traffic.requests))
    return template.replace("$SEED", str(traffic.seed)).replace("$REQUESTS\n", requests)

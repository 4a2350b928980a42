"""Brings the statuses of data-parallel engines on other hosts to the server's, with the server's own calls to them.

Each of those engines has its own scheduler, which acts on its findings. Only the summary and the metrics need this.
"""

import asyncio
import json
import socket
import weakref
from typing import Any

from kvcanary.serving import status_files
from kvcanary.serving.reporter import Reporter
from kvcanary.serving.settings import Settings
from kvcanary.serving.status_files import WorkerStatus

from .needs import RELEASE
from .release import ask_every_engine, have_engines_ended

STATUSES = "kvcanary_statuses"  # what the server calls on each engine

_SECONDS_BETWEEN_CALLS = 0.25
_MOST_FAILED_CALLS = 20  # in a row. One that fails loses nothing, since the next fetches whole statuses


def statuses_for(core: Any, servers_folder: str) -> str | None:
    """In an engine: its host's statuses as JSON, by their files' names. None if the server can read them itself."""
    if str(folder := status_files.folder()) == servers_folder:
        return None
    statuses = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    return json.dumps({name: each | {"host": each["host"] or socket.gethostname()} for name, each in statuses.items()})


async def follow_engines(client: "weakref.ref[Any]", settings: Settings) -> None:
    """In the server. It ends at once if every engine is on this host, and else when the engines do."""
    try:
        has_others = await _fetch(client())
    except Exception as error:  # vLLM passes on only the text of an engine's error
        _report(settings, f"it lacks kvcanary or the KVCANARY variables, or did not answer: {error}")
        return
    failed_calls = 0
    while has_others:
        await asyncio.sleep(_SECONDS_BETWEEN_CALLS)
        if client() is None or have_engines_ended(client()):
            return
        try:
            has_others, failed_calls = await _fetch(client()), 0
        except Exception as error:
            failed_calls += 1
            if failed_calls == _MOST_FAILED_CALLS:
                _report(settings, f"its findings could not be fetched, so see its own log: {error}")


def _report(settings: Settings, why: str) -> None:
    Reporter(settings, RELEASE.name(), "a data-parallel engine").failed(why)


async def _fetch(client: Any) -> bool:
    folder = status_files.folder()
    answers = [json.loads(each) for each in await ask_every_engine(client, STATUSES, str(folder)) if each]
    for name, fields in (item for answer in answers for item in answer.items()):
        status_files.post(folder / f"replica-{_plain(name)}.json", WorkerStatus(**fields))
    return bool(answers)


def _plain(name: str) -> str:
    """It came over a socket, and goes into a path."""
    return "".join(filter(str.isalnum, name))

"""A server that speaks as a guarded vLLM does and runs no model: python fake_server.py PORT [QUIRK[=VALUE]...]

A bug strikes a request whose first page is cached under another salt, so only particular traffic reaches it.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

from aiohttp import web
from prometheus_client import generate_latest

from kvcanary.serving import settings, status_files
from kvcanary.serving.metrics import Collector

PORT, QUIRKS = int(sys.argv[1]), dict(each.partition("=")[::2] for each in sys.argv[2:])
PAGE = 4
FOLDER = Path(os.environ.get(status_files.VARIABLE) or tempfile.mkdtemp(dir=QUIRKS["notes"]))
OPTIONS = settings.parse_options(os.environ.get(settings.OPTIONS, "").split(","))
SIZES = {"page_tokens": PAGE, "pool_tokens": int(QUIRKS.get("pool", 256)), "max_requests": 4}
SIZES |= {"max_step_tokens": 16, "context_tokens": 128, "vocabulary_tokens": 256}
status = status_files.WorkerStatus(engine="vllm 0.0", worker="rank 0", mode="log", pid=os.getpid(), began=0)
status.attached, status.sizes, status.not_covered = True, SIZES, ["anything at all, being a fake"]
status.stats, status.situations = Counter(), Counter()
salts_of_pages, strikes = {}, Counter()


def note(name, text):
    with open(Path(QUIRKS["notes"], name), "a") as file:
        print(text, file=file)


def post():
    if "noisy" in QUIRKS and strikes["any"] > int(QUIRKS["after"]):
        status.not_recomputed = {status_files.NOISY_SUSPECTS: 1}
    if "unguarded" not in QUIRKS:
        status_files.post(FOLDER / "worker.json", status)


def report(reason, name):
    status.reasons[reason] += 1
    status.incident_counts[reason] += 1
    if events := os.environ.get(settings.EVENTS):
        with open(events, "a") as file:
            print(json.dumps({"incident": {"message": f"{reason} in {name}\n  replay: elsewhere"}}), file=file)


def meets_the_bug(body):
    salts = salts_of_pages.setdefault(tuple(body["prompt"][:PAGE]), set())
    status.situations["prefix_hit"] += body.get("cache_salt") in salts
    is_met = len(body["prompt"]) > PAGE and bool(salts - {body.get("cache_salt")})
    salts.add(body.get("cache_salt"))
    strikes["met"] += is_met
    if "lasting" in QUIRKS and strikes["met"]:  # once it has struck, every request fails
        return True
    return is_met and strikes["met"] % int(QUIRKS.get("every", 1)) == 0 and "bug" in QUIRKS


async def complete(request):
    body = await request.json()
    bug = QUIRKS["bug"] if meets_the_bug(body) else None
    strikes["any"] += 1
    is_late = strikes["any"] > int(QUIRKS.get("after", 0))
    if is_late and "gives_up" in QUIRKS and len(body["prompt"]) == 5:
        return web.Response(status=503, text="the engine is dead")
    if bug == "crash" or ("dies_of_the_control" in QUIRKS and Path(OPTIONS["plant_on_file"]).exists()):
        print("the fake has had enough", flush=True)
        os._exit(3)
    if bug == "error" or ("refuses" in QUIRKS and len(body["prompt"]) > 5):
        return web.Response(status=500 if bug else 400, text=f"no, \x1b[2J{request.headers.get('Authorization')}")
    trigger = Path(OPTIONS.get("plant_on_file", FOLDER / "none"))
    if trigger.exists():
        trigger.unlink()
        status.situations["planted_fault"] += 1
        if "blind" not in QUIRKS:
            report("KV_CHANGED", body["request_id"])
    status.running += 1
    try:
        return await stream(request, body, bug)
    except (ConnectionError, asyncio.CancelledError):
        status.situations["cancel"] += 1
        status.running += "keeps_cancelled" in QUIRKS
        raise
    finally:
        status.running -= 1
        status.situations.update(request=body["n"], salt="cache_salt" in body, adapter=body["model"] != "fake")
        status.stats.update(
            steps=not (is_late and "checks_nothing" in QUIRKS), tokens_written=1, requests_recomputed=body["n"]
        )
        if bug == "leak":
            report("WRONG_PREFIX", body["request_id"])
        status.reasons["KV_CHANGED"] += "old_damage" in QUIRKS
        status.failure = "the canary fell over" if bug == "unguard" else status.failure
        post()


async def stream(request, body, bug):
    response = web.StreamResponse()
    await response.prepare(request)
    tokens = list(body["prompt"])
    while bug == "hang":
        await response.write(b": still here\n\n")
        await asyncio.sleep(0.05)
    for step in range(10**9 if bug == "endless" else body["max_tokens"] - (bug == "cut")):
        await asyncio.sleep(0.001)
        tokens.append((zlib.crc32(bytes(tokens)) + (bug == "leak")) % 256)
        end = "length" if step + 1 == body["max_tokens"] and bug != "endless" else None
        ids = None if "no_ids" in QUIRKS else tokens[-1:]
        choices = [{"index": index, "token_ids": ids, "finish_reason": end} for index in range(body["n"])]
        await response.write(b"data: " + (b"[1" if bug == "garbage" else json.dumps({"choices": choices}).encode()))
        await response.write(b"\n\n")
    await response.write(b"data: [DONE]\n\n")
    return response


@web.middleware
async def front(request, handler):
    if request.method == "POST":
        note("requests", await request.text())
    if "redirect" in QUIRKS and request.path == QUIRKS["redirect"]:
        raise web.HTTPTemporaryRedirect(f"http://127.0.0.1:{PORT}/elsewhere")
    if request.path == "/elsewhere":
        note("followed", request.path)
    is_let_in = request.headers.get("Authorization") == f"Bearer {QUIRKS.get('key')}"
    if "key" in QUIRKS and request.path.startswith("/v1") and not is_let_in:
        raise web.HTTPUnauthorized
    return await handler(request)


async def page(request):
    cards = [{"id": "fake"}, *([{"id": "adapter", "parent": "fake"}] if "adapter" in QUIRKS else [])]
    pages = {"health": "", "v1/models": json.dumps({"data": cards})}
    return web.Response(text=(pages | {"metrics": generate_latest(Collector(FOLDER)).decode()})[request.path[1:]])


note("pids", os.getpid())
note("options", json.dumps(OPTIONS | {"has_key": "KVCANARY_API_KEY" in os.environ}))
if "stubborn" in QUIRKS:  # it leaves a process in another session, and neither heeds SIGTERM
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    note("pids", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
if "dies" in QUIRKS:
    sys.exit("no such model")
if "no_tracking" in QUIRKS and OPTIONS["track_allocations"]:
    status.failure = "HiCache with track_allocations is not supported"
post()
if "never_up" in QUIRKS:
    time.sleep(600)
app = web.Application(middlewares=[front])
app.add_routes([web.post("/v1/completions", complete), web.get("/{path:.*}", page)])
options = {"handler_cancellation": True, "handle_signals": False, "print": None}
web.run_app(app, host="127.0.0.1", port=PORT, **options)

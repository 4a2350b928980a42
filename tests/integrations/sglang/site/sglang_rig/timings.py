"""Orders of events that a busy engine meets by chance, and a GPU's lag. Each is for `RIG_PLANT`, and is no bug."""

import json
import math
import os
import time
from pathlib import Path
from unittest import mock

import torch
from sglang.srt.disaggregation.common.conn import CommonKVManager
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

from kvcanary.integrations.sglang import hooks
from kvcanary.integrations.sglang.host_trips import HostTrips
from kvcanary.integrations.sglang.release import SglangScheduler


def loader_follows_bystander():
    """The request "bystander" is prefilled first, and "loader" in the very next step, with what it has fetched."""
    next_prefill, take_events = Scheduler.get_new_batch_prefill, UnifiedRadixCache.check_hicache_events
    waiting = []

    def in_that_order(scheduler, *arguments, **options):
        waiting[:] = [request.rid for request in scheduler.waiting_queue]
        if waiting == ["bystander"]:
            with mock.patch.object(scheduler, "waiting_queue", []):
                return next_prefill(scheduler, *arguments, **options)
        while waiting == ["loader"] and scheduler.tree_cache.ongoing_prefetch:
            take_events(scheduler.tree_cache)
            time.sleep(0.005)
        return next_prefill(scheduler, *arguments, **options)

    Scheduler.get_new_batch_prefill = in_that_order
    UnifiedRadixCache.check_hicache_events = lambda tree: None if "bystander" in waiting else take_events(tree)


def records_lag_behind_loads():
    """Loaded slots get their records behind the forward. On a GPU that is long after the host has asked for it.

    Here they get them only when the host waits for that, or handles the result of that step.
    """
    loader_follows_bystander()
    if torch.cuda.is_available():
        return
    end_loads, wait_for_result = HostTrips.end_loads, SglangScheduler.wait_for_result
    old_records, withheld = [], []  # each is a canary's records, some slots, and values for those

    def catch_up():
        while withheld:
            records, slots, new = withheld.pop()
            records[slots] = new

    def note_old_records(trips):
        (canary,), slots = trips._records["kv"], torch.cat([load.slots for load in trips.loads])
        old_records.append((canary._pool.cold, slots, canary._pool.cold[slots]))
        event = mock.Mock(query=lambda: not withheld, synchronize=catch_up)
        with mock.patch.object(SglangScheduler, "mark_forward_stream", return_value=event):
            end_loads(trips)

    def fall_behind(scheduler, result):
        catch_up()
        if old_records:  # the step that loads has been launched, and this is the result of the one before it
            records, slots, old = old_records.pop()
            withheld.append((records, slots, records[slots]))
            records[slots] = old
        wait_for_result(scheduler, result)

    HostTrips.end_loads, SglangScheduler.wait_for_result = note_old_records, fall_behind


def never_idle():
    """As when the next message always comes before the engine has been idle for long."""
    hooks._LULL_SECONDS = math.inf


def second_prefills_are_asked_by_file():
    """A decode engine would ask the prefill engine's HTTP server, which the rig does not start."""

    def ask(manager, receiver, request):
        unfinished = Path(os.environ["RIG_SECOND_PREFILL"] + ".part")
        unfinished.write_text(json.dumps(request))
        unfinished.rename(os.environ["RIG_SECOND_PREFILL"])

    CommonKVManager.submit_prefill_recompute = ask

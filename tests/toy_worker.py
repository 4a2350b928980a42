"""The toy pool under a guard, as a live engine's worker would have it."""

import json

from toy import Toy

from kvcanary import KVView
from kvcanary.serving import status_files
from kvcanary.serving.adapter import PoolSpec, Survey
from kvcanary.serving.guard import Guard
from kvcanary.serving.settings import Settings
from kvcanary.serving.setups import EngineSetup


class Worker(Toy):
    """Request "r1" has row 1 of the table, whose slots are pages 2 and 3."""

    def __init__(self, device, backend, folder, mode, **options):
        super().__init__(device, backend, layers=2)
        self.folder, canary = folder, {"backend": backend} | options.pop("canary", {})
        options.setdefault("incidents", str(folder / "incidents"))
        self.guard = Guard(Settings(mode, canary, str(folder / "events"), **options), "toy 1", "rank 0", "toy")
        with self.guard.attaching():
            self.guard.attach(self)

    def survey(self):
        views = [*map(KVView, self.kv)]
        pool = PoolSpec(num_slots=32, page_size=4, max_requests=4, max_new_tokens=32, kv=views, layers=[[3], [7]])
        setup = EngineSetup(model="toy/model", flags={"block-size": 4}, sizes=dict.fromkeys(status_files.SIZES, 4))
        return Survey(pools=[pool], covered=["everything"], not_covered=["the weather"], setup=setup)

    def connect(self, canaries):
        (self.canary,) = canaries

    def forward(self, *requests, **changes):
        self.guard.begin_step({row: f"r{row}" for row, _, _ in requests}.__getitem__)
        self.step(*requests, **changes)
        self.guard.saw_forward()

    def events(self, kind):
        events = map(json.loads, (self.folder / "events").read_text().splitlines())
        return [each for each in events if each["event"] == kind]

    def named(self):
        return [(each["reason"], each["request_id"]) for each in self.events("violation")]

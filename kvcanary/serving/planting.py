"""Plants a fault when the user asks for one, to prove that the whole path from the canary to the alert works."""

import os

import torch

from ..canary import Canary
from .settings import Settings
from .sinks import logger


class FaultRequest:
    def __init__(self, settings: Settings) -> None:
        self.from_step = settings.plant_at_step  # None while no fault is wanted
        self._trigger = settings.plant_on_file

    def look_for_trigger(self) -> None:
        if not self._trigger:
            return
        try:
            os.remove(self._trigger)
            self.from_step = 0
        except FileNotFoundError:
            pass
        except OSError as error:
            logger.error("kv-canary: plant_on_file is now off, since the file cannot be deleted: %s", error)
            self._trigger = None

    def plant(self, canary: Canary, slot: int) -> None:
        if not canary.kv:  # in an opaque page, nobody knows which bytes are that slot's
            return
        view, slots = canary.kv[-1], torch.tensor([slot], device=canary.device)
        row = view.read(slots)
        row.view(-1).view(torch.uint8)[0] ^= 1
        view.write(slots, row)
        self.from_step = None
        logger.warning("kv-canary: planted a fault in slot %d, as asked", slot)

    def close(self) -> None:
        if self.from_step is not None:
            logger.warning("kv-canary: the fault that was asked for was never planted: no step could take it")

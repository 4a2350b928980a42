"""What SGLang's driver has its rig run inside the engine's processes."""

from unittest import mock

from integrations.contract.driver import BREAKDOWN

from kvcanary import Canary


def broken_canary(runner, forward, own, other):
    mock.patch.object(Canary, "step", side_effect=MemoryError(BREAKDOWN)).start()

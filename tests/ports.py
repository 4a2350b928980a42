"""Ports on loopback for a server that binds its own some time later."""

import secrets
import socket
from contextlib import suppress


def unclaimed_port():
    """It lies below those that the kernel hands out, so no other program gets it meanwhile by chance."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", 20000 + secrets.randbelow(10000))) as probe:
            return probe.getsockname()[1]

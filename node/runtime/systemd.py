"""Status notifications to systemd."""

import os
import socket
from contextlib import suppress
from typing import Literal


def notify_systemd(state: Literal["READY", "WATCHDOG", "STOPPING"]) -> None:
    """Send `state` to the socket in NOTIFY_SOCKET. Do nothing if that variable is unset."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            socket_address = "\0" + address[1:] if address.startswith("@") else address
            sender.sendto(f"{state}=1".encode(), socket.MSG_DONTWAIT, socket_address)

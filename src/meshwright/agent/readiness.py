"""Probes that end when a server is up. Each runs as a process, so it cannot hold up an agent."""

import http.client
import socket
import time
from itertools import cycle
from urllib.parse import urlsplit


def wait_until_ready(kind: str, value: str, host: str, port: str) -> int:
    """Wait for a port to accept, or a page to answer with success. The coordinator times us out."""
    pause_s = 0.01
    # A server listens either on loopback or on the address that it was told to advertise.
    for candidate in cycle(("localhost", host)):
        try:
            if kind == "port":
                socket.create_connection((candidate, int(port)), timeout=5).close()
                break
            if _answers(
                value if "://" in value else f"http://{candidate}:{port}/{value.lstrip('/')}"
            ):
                break
        except (OSError, http.client.HTTPException):
            pass
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.2, 0.5)
    return 0


def _answers(url: str) -> bool:
    # Not urllib, which would send the request to the proxy that many compute nodes set.
    parts = urlsplit(url)
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = kind(parts.netloc, timeout=30)
    try:
        connection.request("GET", parts._replace(scheme="", netloc="").geturl() or "/")
        return 200 <= connection.getresponse().status < 400
    finally:
        connection.close()

"""The metadata server's process, a child of the driver.

Apart from the driver, gRPC's threads meet neither the application's forks nor its hold on the GIL.
Its settings arrive on standard input, and events for the driver leave on standard output.
"""

import json
import os
import resource
import select
import sys
from contextlib import suppress
from typing import Any

from zc_serializer.space import rpc
from zc_serializer.space.driver.metadata import Metadata


def serve(metadata: Metadata, secret: str) -> rpc.Server:
    verbs = (metadata.register, metadata.acquire, metadata.get_remote, metadata.release)
    return rpc.Server(secret, rpc.METADATA, {verb.__name__: verb for verb in verbs}, {}, threads=2)


def _notify(event: str, detail: Any) -> None:
    with suppress(OSError):  # a driver that does not listen must not stall the server
        # On a line of its own, whatever a site's start-up code has printed.
        os.write(1, f"\n{json.dumps([event, detail])}\n".encode())


def main() -> None:
    secret, host, ports, driver = json.loads(sys.stdin.readline())
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each member
    os.set_blocking(1, False)
    server = serve(Metadata(_notify), secret)
    _notify("port", port := server.start(host, ports))
    if port:
        # A process that the driver forked keeps the pipe open, so the parent is watched as well.
        while os.getppid() == driver and not select.select([0], [], [], 0.5)[0]:
            pass
    os._exit(0)

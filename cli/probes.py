"""`run --health`: liveness and readiness, over HTTP."""

import re
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ..actors import ActorSystem
from ..messages import InvalidValue


def address_of(option: str, text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise InvalidValue(f"{option} must read like 9464 or 0.0.0.0:9464, not {text!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


def serve_probes(system: ActorSystem, address: str, is_serving: Callable[[], bool]) -> None:
    """A store that is down fails neither, or all nodes would be restarted together."""

    class Probe(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            status = system.health(store=False).status
            verdicts = {"/live": status != "failed", "/ready": status != "failed" and is_serving()}
            passes = verdicts.get(self.path.partition("?")[0])
            self.send_response(404 if passes is None else 200 if passes else 503)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(
                b"Ask /live or /ready.\n" if passes is None else f"{status}\n".encode()
            )

        def log_message(self, format: str, *args: Any) -> None:
            """Probes would drown the log."""

    host, port = address_of("--health", address)

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    server = Server((host, port), Probe)
    threading.Thread(target=server.serve_forever, name="tickwright-probes", daemon=True).start()

"""Serves the dashboard alone, to whoever on this machine has its token."""

import errno
import secrets
import signal
import socket
import threading
import webbrowser
from urllib.parse import quote, unquote

import uvicorn
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from ..actors import ActorSystem
from ..dashboard import dashboard
from ..messages import TickwrightError

_HOST = "127.0.0.1"
_OWN_NAMES = (_HOST, "localhost")


def listen(port: int) -> socket.socket:
    if port not in range(65536):
        raise TickwrightError(f"--port must be from 0 to 65535, not {port}")
    try:
        return socket.create_server((_HOST, port))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise TickwrightError(f"port {port} is in use: choose another with --port") from None


def serve(system: ActorSystem, listener: socket.socket, *, read_only: bool, browser: bool) -> None:
    """Until SIGINT or SIGTERM, and then it raises `KeyboardInterrupt`."""
    port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
    cookie = f"tickwright-{port}"  # a browser doesn't keep the cookies of two ports apart

    view = f"{cookie}-view"

    def is_token(given: str) -> bool:
        return secrets.compare_digest(given.encode(errors="replace"), token.encode())

    def authorize(request: Request) -> Response | bool:
        # Any other name is a web page's that points at loopback. The port may be a tunnel's.
        if request.headers.get("host", "").partition(":")[0] not in _OWN_NAMES:
            return PlainTextResponse(f"This dashboard answers only as {_HOST} or localhost.\n", 400)
        if is_token(request.query_params.get("token", "")):
            response = RedirectResponse(f"./{unquote(request.cookies.get(view, ''))}", 303)
            response.set_cookie(cookie, token, httponly=True)
            response.delete_cookie(view)
            return response
        if is_token(request.cookies.get(cookie, "")):
            return True
        response = PlainTextResponse(
            "Open the address that `tickwright dashboard` printed: it holds the token.\n", 403
        )
        page, query = request.url.path[1:], request.url.query
        if cookie in request.cookies and page.isalpha() and "token=" not in query:
            # The command was started anew. Its new address is to lead back here.
            response.set_cookie(view, quote(f"{page}?{query}", safe=""), 3600, httponly=True)
        return response

    app = dashboard(system, authorize=authorize, read_only=read_only)
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
    address = f"http://{_HOST}:{port}/?token={token}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(address, flush=True)
    if browser:  # one in the terminal would wait for its user
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
    uvicorn.Server(config).run([listener])

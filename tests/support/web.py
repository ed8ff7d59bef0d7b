"""A real server for an ASGI application, and a visitor who reads its pages without a script."""

import contextlib
import http.client
import socket
import threading
import time
from html.parser import HTMLParser
from urllib.parse import urlencode, urljoin, urlsplit

import uvicorn
from helpers import until


@contextlib.contextmanager
def serving(app):
    config = uvicorn.Config(app, log_config=None, ws="none", lifespan="off")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server, port = uvicorn.Server(config), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.should_exit = True
            thread.join()


class Page(HTMLParser):
    """`links` and `buttons` are pairs of a label and an address."""

    def __init__(self, url, response, asked_at):
        super().__init__()
        self.url, self.status, self.headers = url, response.status, response.headers
        self.html = response.read().decode()
        self.seconds = time.perf_counter() - asked_at
        self.links, self.buttons, self.tags = [], [], set()
        self._words, self._addresses, self._forms = [], {}, {}
        self.feed(self.html)
        self.text = self._since(0)

    def _since(self, start):
        return " ".join(" ".join(self._words[start:]).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if address := dict(attributes).get({"a": "href", "form": "action"}.get(tag)):
            self._addresses[tag] = urljoin(self.url, address)
        if tag == "form":
            self._hidden = {}
        elif dict(attributes).get("type") == "hidden":
            self._hidden[dict(attributes)["name"]] = dict(attributes)["value"]
        elif tag in ("a", "button"):
            self._start = len(self._words)

    def handle_endtag(self, tag):
        if tag == "a":
            self.links.append((self._since(self._start), self._addresses["a"]))
        elif tag == "form":
            self._addresses.pop("form", None)
        elif tag == "button" and "form" in self._addresses:
            self.buttons.append((self._since(self._start), self._addresses["form"]))
            self._forms[self._addresses["form"]] = self._hidden

    def handle_data(self, data):
        self._words.append(data)

    def follow(self, label):
        return visit(next(url for text, url in self.links if text.startswith(label)))

    def press(self, label, **form):
        url = next(url for text, url in self.buttons if text == label)
        answer = request(url, "POST", self._forms[url] | form, {"Sec-Fetch-Site": "same-origin"})
        return visit(urljoin(url, answer.headers["Location"])) if answer.status == 303 else answer


def request(url, method="GET", form=None, headers=()):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        body = None if form is None else urlencode(form)
        asked_at = time.perf_counter()
        connection.request(method, f"{parts.path}?{parts.query}", body, dict(headers))
        return Page(url, connection.getresponse(), asked_at)


def visit(url, **query):
    """The page, once it has all its figures."""
    url += f"?{urlencode(query)}" * bool(query)
    return until(lambda: "data-counting" not in (page := request(url)).html and page)


def bury(system, queue, key, error, **options):
    """Makes a dead letter, and returns its id."""
    id = system.backlog.publish(queue, key, **options)
    system.backlog.fail(system.backlog.claim(queue, attempts=1), error)
    return id

"""Stands for a language model: `python model.py [PORT]`. It prints each call that it bills."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def events_for(turns):
    role, text = turns[-1]["role"], turns[-1]["text"]
    if role == "user" and text.split()[:1] in (["refund"], ["track"]):
        tool, *orders = text.split()
        return [{"tool": tool, "order": order} for order in orders]
    return [{"token": f"{word} "} for word in f"Noted: {text}".split()]


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        turns = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sys.stdout.write(f"billed: {turns[-1]['text']}\n")
        sys.stdout.flush()
        self.send_response(200)
        self.end_headers()
        for event in events_for(turns):
            self.wfile.write(f"{json.dumps(event)}\n".encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8001
    ThreadingHTTPServer(("127.0.0.1", port), Model).serve_forever()

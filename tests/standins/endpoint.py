"""A server of OpenAI's chat completions, whose replies a test writes."""

import json
import re
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Endpoint(ThreadingHTTPServer):
    """`reply` takes a request's last message, and gives a text, a whole choice, or a status with its message."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = lambda text: "[[TIE]]"
        self.key = None
        self.seconds = 0
        self.most_at_once = 1000  # Any more get 429.
        self.paid = []  # These are the requests that it worked on.
        self.keys_seen = set()
        self.limited = self.at_once = self.peak = 0
        self.lock = threading.Lock()

    def handle_error(self, request, address):
        """A client that was killed is no fault."""

    def texts(self):
        return [body["messages"][-1]["content"] for body in self.paid]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Authorization"].removeprefix("Bearer ")
        server.keys_seen.add(key)
        if server.key and key != server.key:
            return self.send(401, {"error": {"message": f"Incorrect API key provided: {key}"}})
        with server.lock:
            is_limited = server.at_once >= server.most_at_once
            server.limited += is_limited
            server.at_once += not is_limited
            server.peak = max(server.peak, server.at_once)
            server.paid += [] if is_limited else [body]
        if is_limited:
            return self.send(429, {"error": {"message": "Slow down"}})
        time.sleep(server.seconds)
        reply = server.reply(body["messages"][-1]["content"])
        with server.lock:
            server.at_once -= 1
        if isinstance(reply, tuple):
            return self.send(reply[0], {"error": {"message": reply[1]}})
        if isinstance(reply, str):
            reply = {"message": {"role": "assistant", "content": reply}, "finish_reason": "stop"}
        self.send(200, {"choices": [{"index": 0, **reply}]})

    def send(self, status, body):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.send_header("retry-after-ms", "10")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


def tagged(text, name):
    """What a judge is shown under this name."""
    found = re.search(rf"<{name} (\w+)>\n(.*)\n</{name} \1>", text, re.DOTALL)
    return found and found[2]


def babbles(text):
    return zlib.crc32(text.encode()) % 9 == 0


def moody_judge(quality):
    """It knows the better answer, takes the first of two equal ones, and sometimes talks nonsense."""

    def reply(text):
        if babbles(text):
            return "Is it [[A]]? The weather is fine."
        first, second = (quality(tagged(text, f"answer_{side}")) for side in "AB")
        return f"I have thought of [[TIE]], and my verdict is **[[{'B' if second > first else 'A'}]]**.\n"

    return reply


@pytest.fixture
def endpoint():
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()

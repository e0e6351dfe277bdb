"""An OpenAI-compatible server on loopback that misbehaves on request."""

import json
import random
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evolve.fakes import usual_answer


def completion(content, finish_reason="stop", **more):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": content},
        "finish_reason": finish_reason,
    }
    return json.dumps({"object": "chat.completion", "choices": [choice], **more})


FAULTS = {
    "429": (429, '{"error": {"message": "slow down"}}'),
    "500": (500, "oops"),
    "not json": (200, "<html>proxy login</html>"),
    "cut off": (200, completion("hello")[:30]),
    "empty": (200, ""),
    "no object": (200, "[1, 2]"),
    "no choices": (200, '{"choices": []}'),
    "null choices": (200, '{"choices": null, "error": "overloaded"}'),
    "null message": (200, '{"choices": [{"message": null}]}'),
    "null content": (200, completion(None)),
    "number": (200, completion(7, usage="none")),
    "hang": None,
    "hang up": None,
}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.headers, body))
        text = body["messages"][0]["content"]
        fault = server.fault(text)
        if fault in ("hang", "hang up"):
            server.closing.wait(0 if fault == "hang up" else None)
            return
        if fault is None:
            fault = 200, completion(server.answer(text), usage={"total_tokens": 1000})
        status, reply = FAULTS.get(fault, fault)
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply.encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def stand_in(faults=(), answer=None):
    """`faults` is what comes before the good answers, or a function from question to fault."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        script = None if callable(faults) else iter(faults)
        server.fault = (lambda _: next(script, None)) if script else faults
        server.answer = answer or (lambda text: usual_answer(text, random.Random()))
        server.requests, server.closing = [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()

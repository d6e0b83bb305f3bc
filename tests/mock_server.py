"""An OpenAI-style server with known pacing. It tests protocol and timing, never a diagnosis."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def event(text="x", finish=None, **more):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return f"data: {json.dumps({'choices': [choice], **more})}\n\n".encode()


class MockServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["mock"]
        self.key = None
        self.first_s, self.gap_s = 0.02, 0.002
        # Replaces the normal answer: takes the request's number and yields the stream's bytes.
        self.script = None
        self.bodies = []
        self.paths = []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, tokens):
        time.sleep(self.first_s)
        for _ in range(tokens):
            yield event()
            time.sleep(self.gap_s)
        yield event("", "length")
        usage = {"prompt_tokens": 9, "completion_tokens": tokens}
        yield f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n".encode()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path.endswith("/v1/models") and self.server.models:
            self._reply(200, {"data": [{"id": name} for name in self.server.models]})
        else:
            self._reply(404, {"detail": "Not Found"})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            number = len(server.bodies)
            server.bodies.append(body)
            server.paths.append(self.path)
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            self._reply(401, {"error": {"message": f"bad key {self.headers['Authorization']}"}})
        elif server.models and body["model"] not in server.models:
            self._reply(404, {"error": {"message": "The model does not exist."}})
        else:
            self._stream(
                server.script(number) if server.script else server.answer(body["max_tokens"])
            )

    def _stream(self, pieces):
        server = self.server
        with server.lock:
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        with suppress(OSError):
            self.send_response(200)
            self.end_headers()
            for piece in pieces:
                self.wfile.write(piece)
        with server.lock:
            server.in_flight -= 1

    def _reply(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

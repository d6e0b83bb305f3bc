"""An OpenAI-style server with known pacing. It tests protocol and timing, never a diagnosis."""

import json
import socket
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"
# In a script: drop the connection without ending the reply.
HANG_UP = object()
ENDPOINTS = ("completions", "responses", "messages", "embeddings", "rerank")


def data(document):
    return f"data: {json.dumps(document)}\n\n".encode()


def event(text="x", finish=None, index=0, delta=None, **more):
    choice = {"index": index, "delta": delta or {"content": text}, "finish_reason": finish}
    return data({"choices": [choice], **more})


def usage(tokens, **more):
    return data({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": tokens, **more}})


class MockServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host="127.0.0.1", tls=None, port=0):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        name = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if tls else 'http'}://{name}:{self.server_port}"
        self.models, self.owner = ["mock"], None
        self.key = None
        self.pages, self.page_headers = {}, []
        # For a POST without a body, a function that returns its status.
        self.orders = {}
        self.first_s, self.gap_s = 0.02, 0.002
        self.gzip = False
        # What an answer that is not streamed gives its one token, if anything.
        self.logprob = None
        # Closes after each reply, without having said so.
        self.closes = False
        # Replaces the normal answer: takes the request's number and yields the stream's bytes.
        self.script = None
        # Takes a request's body, and returns the status to refuse it with, if any.
        self.refusal, self.refusal_headers = lambda body: None, {}
        # Takes the body of a request that is not streamed, and returns the answer.
        self.document = None
        self.bodies, self.paths, self.headers, self.ports, self.times_s = [], [], [], [], []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass

    @property
    def prompts(self):
        return [body.get("prompt") or body["messages"][-1]["content"] for body in self.bodies]

    def answer(self, tokens, choices=1):
        time.sleep(self.first_s)
        for _ in range(tokens):
            yield b"".join(event(index=index) for index in range(choices))
            time.sleep(self.gap_s)
        yield b"".join(event("", "length", index) for index in range(choices))
        yield usage(tokens * choices)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        server.page_headers.append(self.headers)
        if self.path in server.pages:
            page = server.pages[self.path]
            self._reply(200, page() if callable(page) else page)
        elif self.path.endswith("/v1/models") and server.models:
            self._reply(200, {"data": [{"id": m, "owned_by": server.owner} for m in server.models]})
        else:
            self._reply(404, {"detail": "Not Found"})

    def do_POST(self):
        server = self.server
        if not self.path.endswith(ENDPOINTS):
            server.paths.append(self.path)
            self._reply(server.orders.get(self.path, lambda: 404)(), {})
            return
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            number = len(server.bodies)
            server.bodies.append(body)
            server.paths.append(self.path)
            server.headers.append(self.headers)
            server.ports.append(self.client_address[1])
            server.times_s.append(time.monotonic())
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            self._reply(401, {"error": {"message": f"bad key {self.headers['Authorization']}"}})
        elif server.models and body["model"] not in server.models:
            self._reply(404, {"error": {"message": "The model does not exist."}})
        elif status := server.refusal(body):
            self._reply(status, {"error": {"message": "Bad request."}}, server.refusal_headers)
        elif server.document and not body.get("stream"):
            self._reply(200, server.document(body))
        elif not body.get("stream"):
            logprobs = {"tokens": ["x"], "top_logprobs": [{"x": server.logprob}]}
            self._reply(200, {"choices": [{"logprobs": logprobs if server.logprob else None}]})
        elif server.script:
            self._stream(server.script(number))
        else:
            self._stream(server.answer(body.get("max_tokens", 3), body.get("n", 1)))

    def _stream(self, pieces):
        server = self.server
        with server.lock:
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        whole = False
        with suppress(OSError):
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            if server.gzip:
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            for piece in _gzipped(pieces) if server.gzip else pieces:
                if piece is HANG_UP:
                    break
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            else:
                whole = True
        with server.lock:
            server.in_flight -= 1
        if whole:
            self.wfile.write(b"0\r\n\r\n")
        self.close_connection |= server.closes or not whole

    def _reply(self, status, document, headers=None):
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _gzipped(pieces):
    packer = zlib.compressobj(wbits=31)
    for piece in pieces:
        yield packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH)
    yield packer.flush()

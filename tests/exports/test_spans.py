import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from stallscope import InputError, ServerError, export, tables
from support import unpack


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append((self.path, self.headers, body))
        status, reply = self.server.reply
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


@pytest.fixture
def receiver():
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.posts, server.reply = [], (200, b"{}")
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(tmp_path):
    return unpack("llama-one-slot", tmp_path)


def spans_in(body):
    """OTLP's JSON differs from protobuf's in that ids are hexadecimal."""

    def with_ids(fields):
        ids = {key: bytes.fromhex(text) for key, text in fields.items() if key.endswith("Id")}
        return fields | {key: base64.b64encode(raw).decode() for key, raw in ids.items()}

    request = ParseDict(json.loads(body, object_hook=with_ids), ExportTraceServiceRequest())
    return request.resource_spans[0].scope_spans[0].spans


def length_ms(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6


@pytest.mark.parametrize("path", ["", "/v1/traces"])
def test_each_request_is_a_span_that_its_phases_fill(path, receiver, run):
    done = export(run, "otlp", endpoint=receiver.url + path, headers={"X-Key": "k"})
    ((posted_to, headers, body),) = receiver.posts
    assert (posted_to, headers["X-Key"]) == ("/v1/traces", "k")
    assert headers["Content-Type"] == "application/json"
    spans, requests = spans_in(body), tables(run)["requests"].to_pylist()
    roots = [span for span in spans if not span.parent_span_id]
    assert done.spans_sent == len(spans) == len({span.span_id for span in spans})
    assert "queue" in {span.name for span in spans}
    for root, request in zip(roots, requests, strict=True):
        assert (len(root.trace_id), len(root.span_id)) == (16, 8)
        assert root.start_time_unix_nano / 1e9 == pytest.approx(
            request["time"].timestamp(), abs=1e-5
        )
        phases_ms = sum(length_ms(span) for span in spans if span.parent_span_id == root.span_id)
        assert length_ms(root) == pytest.approx(phases_ms) == pytest.approx(request["e2e_ms"])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, b""), "give its key with --header"),
        ((307, b""), "no redirect is followed"),
        ((200, b'{"partialSuccess": {"rejectedSpans": "3"}}'), "rejected 3 of"),
    ],
)
def test_a_refusal_is_explained(reply, message, receiver, run):
    receiver.reply = reply
    with pytest.raises(ServerError, match=message):
        export(run, "otlp", endpoint=receiver.url)
    assert len(receiver.posts) == 1


def test_only_an_endpoint_that_was_named_gets_spans(receiver, run, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    export(run, "otlp")
    assert spans_in((run / "exports/spans.json").read_bytes())
    with pytest.raises(InputError, match="--endpoint goes with"):
        export(run, "csv", endpoint=receiver.url)
    assert receiver.posts == []

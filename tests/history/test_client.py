"""What is sent to Prometheus, and what is made of its refusals."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from stallscope import InputError, ServerError, history
from stallscope.lab.servers import free_port
from stallscope.monitoring import client
from support import stallscope, stallscope_json

NO_NAMES = 200, b'{"status":"success","data":[]}'


@pytest.fixture
def api():
    """Gives its `replies` in turn, and then the last again."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append((self.path, self.headers))
            status, body = server.replies.pop(0) if server.replies[1:] else server.replies[0]
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.replies = [], [NO_NAMES]
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def first_request(api, url=None, **options):
    with pytest.raises(InputError, match="no series of an engine"):
        history(url or api.url, **options)
    return api.asked.pop()


def test_the_engines_keys_never_go_to_prometheus(api, monkeypatch):
    for name in ("STALLSCOPE_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "of-the-engine")
    monkeypatch.setenv("OPENAI_BASE_URL", api.url)
    assert "Authorization" not in first_request(api)[1]


def test_a_token_a_password_and_a_tenant_are_sent(api, monkeypatch):
    monkeypatch.setenv(client.TOKEN_VARIABLE, "secret")
    _, headers = first_request(api, headers={"X-Scope-OrgID": "team"})
    assert (headers["Authorization"], headers["X-Scope-OrgID"]) == ("Bearer secret", "team")
    _, headers = first_request(api, user="123")
    assert base64.b64decode(headers["Authorization"].removeprefix("Basic ")) == b"123:secret"


@pytest.mark.parametrize(
    "tail", ["", "/", "/api/v1", "/api/v1/query_range?query=up", "/graph?g0=1"]
)
def test_a_prefix_is_kept_and_a_pasted_page_is_not(api, tail):
    path, _ = first_request(api, f"{api.url}/select/0/prometheus{tail}", match=["a=b", "a=c.d"])
    assert urlsplit(path).path == "/select/0/prometheus/api/v1/label/__name__/values"
    assert parse_qs(urlsplit(path).query)["match[]"][0].endswith(r',a=~"b|c\\.d"}')


def test_a_busy_server_is_asked_again_later(api, monkeypatch):
    monkeypatch.setattr(client, "_WAITS_S", (0, 0))
    api.replies = [(429, b""), (503, b""), NO_NAMES]
    first_request(api)
    assert len(api.asked) == 2


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ((401, b"no org id for hunter2-secret"), "STALLSCOPE_PROMETHEUS_TOKEN"),
        ((404, b""), "/prometheus for Mimir"),
        ((200, b"<html>Grafana</html>"), "does not answer as Prometheus"),
        ((302, b""), "redirects"),
        ((400, b'{"error":"parse error"}'), "parse error"),
    ],
)
def test_a_refusal_is_explained_without_the_token(api, reply, said):
    api.replies = [reply]
    with pytest.raises(ServerError, match=said) as raised:
        history(api.url, api_key="hunter2-secret")
    assert "hunter2" not in str(raised.value)
    assert len(api.asked) == 1


def test_the_command_has_the_usual_statuses():
    nobody = f"http://127.0.0.1:{free_port()}"
    assert "connection refused" in stallscope_json("history", nobody, status=3)["error"]
    for wrong in (["--start", "yesterday-ish"], ["--match", "job"], ["--start=1h", "--end=2h"]):
        done = stallscope("history", nobody, *wrong)
        assert (done.returncode, "Traceback" in done.stderr) == (2, False)

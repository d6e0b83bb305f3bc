"""The hub's own client against a stand-in on the loopback interface."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api
from models.checkpoints import TINY, TINY_PARAMETERS, read, tiny_tensors, write_gguf, write_model

from stallscope import InputError
from stallscope.models.reading import read_model

COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/api/models/owner/name":
            files = [{"rfilename": file.name} for file in Path("repository").iterdir()]
            self.answer(200, json.dumps({"id": "name", "sha": COMMIT, "siblings": files}).encode())
        elif self.path.startswith(f"/owner/name/resolve/{COMMIT}/"):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            content = Path("repository", Path(self.path).name).read_bytes()[first : last + 1]
            self.server.sent_bytes += len(content)
            self.answer(206 if content else 416, content)
        else:
            self.answer(404, b"")

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.sent_bytes = [], 0
        url = f"http://127.0.0.1:{server.server_port}"
        files = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_little_more_than_the_header_is_fetched(hub):
    write_model(TINY, tiny_tensors(), "repository")
    assert read_model("owner/name", hub=True).parameters == TINY_PARAMETERS
    assert hub.sent_bytes < 2**17 + 1000


def test_a_gguf_file_is_chosen_by_its_tag(hub):
    Path("repository").mkdir()
    write_gguf("repository/name-Q4_K.gguf", vocabulary=20_000, tensors={"output": (20_000, 256)})
    write_gguf("repository/name-Q4_K_M.gguf")
    assert read_model("owner/name:q4_k", hub=True).output.parameters == 20_000 * 256
    assert hub.sent_bytes == 2**19
    with pytest.raises(InputError, match="name one of its GGUF files"):
        read_model("owner/name", hub=True)


@pytest.mark.parametrize(
    "name", ["nothing", "./a/b", "/a/b", "a/b/c", "a/b.gguf", "here/b", "a/b/"]
)
def test_a_missing_path_is_not_sent_to_the_hub(hub, name):
    Path("here").mkdir()
    with pytest.raises(InputError, match="no such file or folder"):
        read_model(name, hub=True)
    assert hub.asked == []


def test_the_local_cache_serves_without_the_hub(hub):
    with pytest.raises(InputError, match="local cache"):
        read("owner/other")
    assert hub.asked == []
    with pytest.raises(InputError, match="HTTP 404"):
        read_model("owner/other", hub=True)
    repository = Path("cache/models--owner--other")
    for part in ("refs", "snapshots"):
        (repository / part).mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    write_model(TINY, tiny_tensors(), repository / "snapshots" / COMMIT)
    assert read("owner/other").parameters == TINY_PARAMETERS
    assert "local cache" in read_model("owner/other", hub=True).caveats[0]

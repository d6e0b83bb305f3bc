"""Who gets OPENAI_API_KEY. Only mocks are contacted."""

from pathlib import Path

import pytest
import tomli_w

from mock_server import MockServer
from stallscope import Load, bench, diagnose, experiment, watch
from stallscope.engines.address import parse_metrics_address
from stallscope.engines.api_keys import server_address
from support import stallscope

KEY = "meant-for-another"
LOAD = {"requests": 2, "output_tokens": 2, "warmup": 0}


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def keys_seen(server):
    return {headers["Authorization"] for headers in server.headers + server.page_headers}


@pytest.mark.parametrize(
    ("base", "url", "sent"),
    [
        ("", "https://api.openai.com/v1", True),
        ("", "https://API.openai.com:443", True),
        ("", "api.openai.com", False),
        ("", "http://api.openai.com:443", False),
        ("", "https://api.openai.com.example.org", False),
        ("", "https://example.org/api.openai.com", False),
        ("", "http://127.0.0.1:8000", False),
        ("https://example.org/v1?version=1", "https://example.org/other", True),
        ("https://example.org/v1", "https://example.org:8443", False),
        ("https://example.org/v1", "http://example.org", False),
        ("https://example.org/v1", "https://api.openai.com", False),
        ("http://[::1]:8000/v1/", "[::1]:8000", True),
        ("example.org/v1", "example.org", False),
        ("https://[", "https://api.openai.com", False),
    ],
)
def test_it_goes_to_one_origin(base, url, sent, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", base)
    assert server_address(url, None, None, None).api_key == (KEY if sent else None)


def test_a_named_key_comes_first_and_a_withheld_one_is_not_checked(monkeypatch):
    assert server_address("https://api.openai.com", "own", None, None).api_key == "own"
    monkeypatch.setenv("OPENAI_API_KEY", "not a key")
    assert server_address("localhost", None, None, None).api_key is None


def test_another_port_of_its_host_does_not_get_it_as_metrics(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://example.org:8000")
    front = server_address("example.org:8000", None, None, None)
    assert parse_metrics_address("example.org:9000/metrics", front).api_key is None
    assert parse_metrics_address("example.org:8000/engine/metrics", front).api_key == KEY


def test_no_command_sends_it_unasked(mock):
    diagnose(mock.url, Load(**LOAD), html=False)
    watch(mock.url, duration=0.5, html=False)
    assert stallscope("doctor", mock.url).returncode == 0
    assert keys_seen(mock) == {None}


def test_of_a_plans_servers_only_its_own_gets_it(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{mock.url}/v1")
    with MockServer() as other:
        plan = {"hypothesis": "It helps", "predicted_speedup": 2, "repeats": 1}
        plan |= {"server": {"url": mock.url}, "workloads": {"w": LOAD}}
        Path("plan.toml").write_text(tomli_w.dumps(plan | {"factors": {"b": {"url": other.url}}}))
        experiment("plan.toml", html=False)
    assert (keys_seen(mock), keys_seen(other)) == ({f"Bearer {KEY}"}, {None})


def test_a_refusal_says_that_it_was_withheld_and_how_to_name_a_key(mock):
    mock.key = KEY
    error = bench(mock.url, Load(**LOAD), html=False).error
    assert "OPENAI_API_KEY was not sent" in error and "--api-key-env" in error
    named = ("--requests", 1, "--no-html", "--api-key-env", "OPENAI_API_KEY")
    assert stallscope("bench", mock.url, *named).returncode == 0

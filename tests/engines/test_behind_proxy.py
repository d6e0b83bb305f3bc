from pathlib import Path

import pytest

from mock_server import MockServer
from stallscope import InputError, Load, ServerError, bench
from stallscope.engines.address import parse_address, parse_metrics_address
from stallscope.run.reader import read_run
from stallscope.run.tables import Metric

PROPS = {"total_slots": 3, "default_generation_settings": {"n_ctx": 512}}


@pytest.mark.parametrize("suffix", ["", "/", "/metrics", "/metrics/"])
def test_the_engine_is_read_where_the_user_says(mock, suffix):
    with MockServer() as engine:
        engine.owner = "llamacpp"
        engine.pages = {"/metrics": b"llamacpp:requests_deferred 2\n", "/props": PROPS}
        load = Load(requests=1, output_tokens=2)
        result = bench(mock.url, load, metrics=engine.url + suffix, html=False)
    run = read_run(Path(result.run))
    assert (result.engine, run.manifest.server.slots) == ("llama.cpp", 3)
    assert run.manifest.server.metrics_url == engine.url
    assert {row.value for row in run.rows(Metric)} == {2}
    assert "/metrics" not in mock.paths
    assert (len(mock.bodies), len(engine.bodies)) == (1, 0)


@pytest.mark.parametrize(
    ("front", "engine", "sent"),
    [
        ("http://a:1", "a:2/metrics", True),
        ("http://a:1", "b:1/metrics", False),
        ("https://a:1", "http://a:2", False),
        ("https://127.0.0.1:1", "http://127.0.0.1:2", True),
    ],
)
def test_secrets_stay_on_their_host(front, engine, sent):
    headers = parse_metrics_address(engine, parse_address(front, "key", {"X-Team": "t"})).headers
    assert ("Authorization" in headers, "X-Team" in headers) == (sent, sent)


def test_a_wrong_metrics_url_is_named(mock):
    with pytest.raises(InputError, match="--metrics"):
        bench(mock.url, metrics="ftp://127.0.0.1")
    with MockServer() as gone:
        pass
    with pytest.raises(ServerError, match="--metrics: cannot reach"):
        bench(mock.url, metrics=gone.url)

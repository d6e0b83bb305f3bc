import itertools
import ssl
import time

import pytest
import trustme

from mock_server import DONE, HANG_UP, MockServer, data, event, usage
from stallscope import InputError, Load, ServerError, bench
from support import measure, warns

TWO = Load(requests=2, output_tokens=3)


def _comments_only():
    for _ in range(200):
        yield b": ping\n\n"
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("pieces", "kind"),
    [
        (lambda: [event(), HANG_UP], "cut"),
        (lambda: [event()], "no-finish"),
        (lambda: [event(), DONE], "no-finish"),
        (lambda: [event(), data({"error": {"message": "boom"}}), DONE], "error-event"),
        (lambda: [event(), event("", "abort")], "error-event"),
        (lambda: [b"data: {oops\n\n"], "bad-stream"),
        (lambda: itertools.repeat(b"x" * 2**16), "bad-stream"),
        (lambda: itertools.repeat(event() * 500), "endless"),
        (lambda: itertools.repeat(b": %s\n" % (b"x" * 2**16)), "endless"),
        (lambda: [event("", "stop")], "empty"),
        (_comments_only, "timeout"),
    ],
)
def test_a_broken_stream_is_a_failure_of_its_kind_and_is_not_sent_again(mock, pieces, kind):
    mock.script = lambda number: pieces() if number == 1 else mock.answer(2)
    stage = measure(mock, requests=3, timeout=2 if kind == "timeout" else 60).stages[0]
    assert (stage.requests.ok, stage.requests.failures) == (2, {kind: 1})
    assert (len(mock.bodies), stage.output_tokens) == (3, 4)


@pytest.mark.parametrize("ending", [[], [DONE], [HANG_UP]])
def test_a_finished_stream_needs_no_done(mock, ending):
    mock.script = lambda _: [event(), event("x", "stop"), usage(2), *ending]
    assert measure(mock, requests=2).stages[0].requests.ok == 2


def test_connections_are_kept_unless_the_user_says_no(mock):
    measure(mock, requests=4)
    measure(mock, requests=4, keep_alive=False)
    assert (len(set(mock.ports[:4])), len(set(mock.ports[4:]))) == (1, 4)


def test_a_compressed_stream_is_read_as_it_comes(mock):
    mock.gzip, mock.gap_s = True, 0.03
    stage = measure(mock, requests=2).stages[0]
    assert (stage.output_tokens, stage.chunk_gap_ms.count) == (6, 4)
    assert stage.e2e_ms.min >= 20 + 2 * 30


def test_https_trusts_the_given_authority_alone(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with MockServer(tls=context) as server:
        long = Load(requests=3, input_tokens=100_000, output_tokens=3)
        assert bench(server.url, long, ca_file="ca.pem", html=False).stages[0].output_tokens == 9
        with pytest.raises(ServerError, match="not trusted"):
            bench(server.url, TWO)
        with pytest.raises(ServerError, match="not trusted"):
            bench(server.url.replace("127.0.0.1", "localhost"), TWO, ca_file="ca.pem")


@pytest.mark.needs("ipv6")
def test_ipv6():
    with MockServer("::1") as server:
        assert bench(server.url, TWO, html=False).stages[0].requests.ok == 2
        assert server.headers[0]["Host"] == f"[::1]:{server.server_port}"


def test_a_path_prefix_and_headers_are_sent_and_headers_are_not_stored(mock, tmp_path):
    bench(f"{mock.url}/team/v1", TWO, headers={"x-token": "very-private"}, out="run")
    assert all(path.startswith("/team/") for path in mock.paths)
    assert "/team/v1/chat/completions" in mock.paths
    assert mock.headers[0]["X-Token"] == "very-private"
    assert not any(b"very-private" in file.read_bytes() for file in tmp_path.glob("run/*"))


@pytest.mark.parametrize("header", [{"A": "b\r\nC: d"}, {"A b": "c"}, {"content-length": "1"}])
def test_a_header_cannot_break_the_request(mock, header):
    with pytest.raises(InputError, match="header"):
        bench(mock.url, TWO, headers=header)


@pytest.mark.needs("linux")
def test_chunks_are_stamped_by_the_kernel(mock):
    assert measure(mock, requests=10).timestamps == "kernel"


def test_a_server_that_buffers_its_stream_is_pointed_out(mock):
    mock.script = lambda _: [event() * 20 + event("", "length") + usage(20)]
    assert warns(measure(mock, requests=2, output_tokens=20), "one burst")


def test_no_request_is_lost_to_a_server_that_closes_without_saying_so(mock):
    mock.closes = True
    stage = measure(mock, requests=4, rate=4, arrival="constant").stages[0]
    assert (stage.requests.ok, len(mock.bodies)) == (4, 4)

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.engines import llamacpp, vllm
from stallscope.engines.address import parse_address
from stallscope.engines.catalogue import OTHER, engine_named, recognise
from stallscope.engines.prometheus import SignalReader, pooled
from stallscope.engines.settings import with_command_line
from stallscope.errors import InputError
from stallscope.run.manifest import Server
from support import sample

READER = SignalReader(vllm.ENGINE.metrics)


def read(page, engine=vllm):
    return pooled(SignalReader(engine.ENGINE.metrics).totals(page))


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" HTTP://Host:1/v1/ ", "http://host:1"),
        ("https://host/team/v1/chat/completions", "https://host:443/team"),
        ("http://[::1]:9/", "http://[::1]:9"),
    ],
)
def test_urls_as_people_type_them(typed, url):
    assert parse_address(typed).url == url


@pytest.mark.parametrize(
    "typed", ["", "ftp://h", "http://h:99999", "http://h/a b", "http://u:secret@h", "h?key=secret"]
)
def test_a_bad_url_is_refused_without_repeating_a_secret(typed):
    with pytest.raises(InputError) as refusal:
        parse_address(typed)
    assert "secret" not in str(refusal.value)


def test_a_key_cannot_add_a_header():
    with pytest.raises(InputError, match="API key"):
        parse_address("localhost:1", "a\r\nX-Other: b")


@given(st.text())
def test_any_text_is_an_address_or_an_input_error(text):
    try:
        address = parse_address(text)
    except InputError:
        return
    assert address.url.isascii()
    assert not set(address.url) & set(" \r\n")


@given(
    st.lists(st.tuples(st.text("ab {}#,=é"), st.integers(0, 10**6)), min_size=1),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_series_is_summed_over_its_labels(series, newline):
    lines = [
        f'vllm:num_requests_waiting{{model_name="{name}"}} {value:e}' for name, value in series
    ]
    lines.append("vllm:num_requests_waiting_for_something_new 5")
    totals = read(newline.join(lines).encode())
    assert totals == {"waiting": pytest.approx(sum(value for _, value in series))}


@given(st.binary())
def test_a_broken_line_does_not_hide_a_good_one(junk):
    page = b"vllm:num_requests_running" + junk + b"\nvllm:num_preemptions_total 3\n"
    assert read(page)["preemptions"] == 3


def test_a_series_under_two_names_counts_once():
    page = b"vllm:kv_cache_usage_perc 0.5\nvllm:gpu_cache_usage_perc 0.5\n"
    page += b"vllm:num_requests_running NaN"
    assert read(page) == {"kv_usage": 0.5}


def test_real_pages_are_recognised_and_read():
    page = sample("vllm-0.26.0-gpu/long-prompt-neighbour.after.prom").read_bytes()
    assert recognise([], page) is vllm.ENGINE
    assert read(page)["prompt_tokens"] == 173495
    assert pooled(READER.buckets(page))["step_tokens.le.8.0"] == 2967
    page = sample("llama.cpp-9222/metrics-during.txt").read_bytes()
    assert recognise([], page) is llamacpp.ENGINE
    assert read(page, llamacpp)["waiting"] == 2
    assert recognise(["someone"], b"up 1") is OTHER


def test_only_listed_flags_are_stored():
    arguments = ["vllm", "--api-key", "secret", "--max_num_seqs=7", "--enforce-eager", "/models/m"]
    server = with_command_line(Server("url", "vllm"), vllm.ENGINE, arguments)
    assert server.settings == {"max_num_seqs": "7", "enforce_eager": "on"}
    assert server.slots == 7


def test_a_short_flag_is_stored_under_its_long_name():
    vllm = engine_named("vllm")
    short, long = (
        with_command_line(Server("", "vllm"), vllm, ["vllm", "serve", "m", flag, "2"]).settings
        for flag in ("-tp", "--tensor-parallel-size")
    )
    assert short == long == {"tensor_parallel_size": "2"}

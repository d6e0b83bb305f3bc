import itertools
import json
import random
import string
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mock_server import event, usage
from stallscope import InputError, Load
from stallscope.load.lengths import parse_lengths
from stallscope.load.plan import plan_load
from stallscope.load.traffic.schedule import stage_schedule
from support import measure, warns


def planned(count=None, **load):
    plan = plan_load(Load(**load), default_warmup=0)
    return list(itertools.islice(stage_schedule(plan, plan.workload.stages[0]), count))


def offsets_s(**load):
    return np.array([order.offset_s for order in planned(**load)])


@pytest.mark.parametrize(("arrival", "variation"), [("constant", 0), ("poisson", 1), ("bursty", 2)])
def test_arrivals_have_their_rate_and_spread_and_repeat(arrival, variation):
    first, again = (offsets_s(rate=50, arrival=arrival, requests=10_000, seed=3) for _ in "ab")
    assert (first == again).all()
    assert np.diff(first).mean() == pytest.approx(0.02, rel=0.05)
    assert np.diff(first).std() / 0.02 == pytest.approx(variation, rel=0.1, abs=1e-6)


@pytest.mark.parametrize(("start", "end"), [(10, 90), (90, 10)])
def test_a_ramp_changes_the_rate_evenly(start, end):
    times_s = offsets_s(rate=start, ramp_to=end, arrival="constant", duration=4)
    per_second, _ = np.histogram(times_s, range(5))
    assert per_second == pytest.approx(np.interp(np.arange(4) + 0.5, [0, 4], [start, end]), abs=1)


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [("40", 40, 0), ("10-70", 40, 17.6), ("normal:40,5", 40, 5), ("lognormal:400,300", 400, 300)],
)
def test_lengths_follow_their_distribution(text, mean, deviation):
    lengths, draws = parse_lengths("x", text), random.Random(0)
    sample = np.array([lengths.draw(draws) for _ in range(20_000)])
    assert (sample.mean(), sample.std()) == pytest.approx((mean, deviation), rel=0.05)


@given(st.text("0123456789-,: normalg", max_size=20))
def test_any_text_is_a_length_or_a_clear_error(text):
    try:
        assert parse_lengths("x", text).draw(random.Random(0)) >= 1
    except InputError as error:
        assert "--x" in str(error)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_classes_get_their_shares_in_every_round(weights):
    mix = {f"c{place}": {"weight": weight} for place, weight in enumerate(weights)}
    counts = Counter(order.source.spec.name for order in planned(sum(weights), mix=mix))
    assert [counts[name] for name in mix] == weights


def test_a_mix_file_finds_its_datasets_beside_it(mock, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/own.txt").write_text("my prompt\n")
    (tmp_path / "work/mix.toml").write_text('[own]\ndataset = "own.txt"\n[made]\nInput-Tokens = 4')
    measure(mock, mix="work/mix.toml", requests=2)
    assert (mock.prompts[0], len(mock.prompts[1].split())) == ("my prompt", 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[a\n", "not valid TOML"),
        ("weight = 2", "must be a table"),
        ("[a]\nwieght = 2", "class 'a': no option is called 'wieght'"),
        ("[a]\nturns = 0", "class 'a': --turns"),
        ("[a]\nextra_body = {n = 0}", "n must be"),
    ],
)
def test_a_bad_mix_names_the_cause(tmp_path, text, message):
    (tmp_path / "mix.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        planned(1, mix="mix.toml")


def test_a_seed_fixes_the_prompts_and_without_one_each_run_has_new_words(mock):
    for seed in (1, 1, None, None):
        measure(mock, requests=2, seed=seed, endpoint="completions", input_tokens=12)
    assert mock.prompts[:2] == mock.prompts[2:4]
    assert len(set(mock.prompts)) == 6
    assert {len(prompt.split()) for prompt in mock.prompts} == {12}


def test_prompts_share_their_prefix_and_nothing_more(mock):
    measure(mock, requests=6, prefix_tokens=20, prefixes=2, input_tokens=10)
    words = [prompt.split() for prompt in mock.prompts]
    assert len({tuple(prompt[:20]) for prompt in words}) == 2
    assert len({tuple(prompt[20:]) for prompt in words}) == 6


def test_a_tokenizer_makes_lengths_exact_and_counts_for_a_server_that_does_not(mock, tmp_path):
    letters = {letter: number for number, letter in enumerate(string.ascii_lowercase)}
    spec = {
        "version": "1.0",
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "BPE", "vocab": letters, "merges": []},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    mock.script = lambda _: [event("abc"), event("de", "stop")]
    stage = measure(mock, requests=2, input_tokens=50, tokenizer=".").stages[0]
    assert [len(prompt.replace(" ", "")) for prompt in mock.prompts] == [50, 50]
    assert (stage.output_tokens, stage.token_sources) == (10, {"tokenizer": 2})


def test_a_repeated_run_gets_a_new_salt_where_the_engine_takes_one(mock):
    mock.owner = "vllm"
    for _ in "ab":
        measure(mock, requests=2, seed=1, prefix_tokens=8)
    first, second, third, _ = (body["cache_salt"] for body in mock.bodies)
    # What vLLM accepts.
    assert first.isalnum() and len(first) <= 128
    assert first == second != third
    assert mock.prompts[:2] == mock.prompts[2:]


def test_a_cold_cache_gives_no_two_prompts_the_same_start(mock, tmp_path):
    (tmp_path / "prompts.txt").write_text("the same long prompt\n")
    for _ in "ab":
        measure(mock, dataset="prompts.txt", requests=2, cache="cold")
    assert all(prompt.endswith(" the same long prompt") for prompt in mock.prompts)
    assert len({tuple(prompt.split()[:4]) for prompt in mock.prompts}) == 4


def test_a_warm_cache_has_seen_each_prompt_before(mock):
    result = measure(mock, requests=3, cache="warm")
    assert mock.prompts[:3] == mock.prompts[3:]
    assert result.stages[0].requests.ok == 3


def test_hits_on_the_chat_template_alone_do_not_make_a_cache_warm(mock):
    counts = usage(1, prompt_tokens_details={"cached_tokens": 3})
    mock.script = lambda _: [event("x", "stop"), counts]
    assert warns(measure(mock, requests=2, input_tokens=6, cache="warm"), "not warm")


@pytest.mark.parametrize(
    ("cache", "cached", "warning"), [("auto", 8, "--cache cold"), ("warm", 0, "not warm")]
)
def test_hits_that_were_not_meant_are_pointed_out(mock, cache, cached, warning):
    counts = usage(1, prompt_tokens_details={"cached_tokens": cached})
    mock.script = lambda _: [event("x", "stop"), counts]
    result = measure(mock, requests=2, input_tokens=9, cache=cache)
    assert result.prefix_cache.hit_share == pytest.approx(cached / 9)
    assert warns(result, warning)

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mock_server import data, event
from stallscope import Load, diagnose
from stallscope.load.wire.rate_limits import MAX_RETRY_AFTER_S, retry_after_s
from support import causes, measure

DATE = b"wed, 21 oct 2026 07:28:00 gmt"


def test_they_are_counted_apart_from_other_errors(mock):
    statuses = iter([429, 503, 500, None])
    mock.refusal = lambda body: next(statuses)
    counts = measure(mock, requests=4).stages[0].requests
    assert (counts.ok, counts.failures) == (1, {"rate-limited": 2, "http-error": 1})


@pytest.mark.parametrize(
    ("before", "error", "failure"),
    [
        (b"", {"code": 503, "message": "The request queue is full."}, "rate-limited"),
        (b"", {"type": "overloaded_error"}, "rate-limited"),
        (b"", {"code": 500}, "error-event"),
        (event(), {"code": 503}, "error-event"),
    ],
)
def test_a_stream_may_be_turned_away_before_its_first_token(mock, before, error, failure):
    mock.script = lambda _: [before + data({"error": error})]
    assert measure(mock, requests=1).stages[0].requests.failures == {failure: 1}


@pytest.mark.parametrize("turns", [1, 2])
def test_a_stream_rests_as_long_as_it_is_told(mock, turns):
    mock.refusal, mock.refusal_headers = lambda body: 429, {"Retry-After": "0.5"}
    measure(mock, requests=2, turns=turns)
    assert mock.times_s[1] - mock.times_s[0] >= 0.5


@pytest.mark.parametrize(("load", "sent"), [({"rate": 40, "arrival": "constant"}, 20), ({}, 1)])
def test_an_open_loop_keeps_its_schedule_and_no_rest_outlasts_a_stage(mock, load, sent):
    mock.refusal, mock.refusal_headers = lambda body: 503, {"Retry-After": "3600"}
    result = diagnose(mock.url, Load(duration=0.5, warmup=0, **load), html=False)
    assert result.stages[0].requests.failures == {"rate-limited": sent}
    assert (result.assessment, causes(result)) == ("failing", ["turned-away"])
    assert result.findings[0].lost_seconds == pytest.approx(sent * MAX_RETRY_AFTER_S, rel=0.1)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        (b"7", 7),
        (b"9" * 400, MAX_RETRY_AFTER_S),
        (DATE.replace(b":00 ", b":12 "), 12),
        (b"wed oct 21 07:28:03 2026", 3),
        (DATE.replace(b"2026", b"2020"), 0),
        (b"-1", None),
        (b"soon", None),
    ],
)
def test_retry_after_is_seconds_or_a_date(value, seconds):
    assert retry_after_s(value, DATE) == seconds


@given(st.integers(0, len(DATE)), st.binary(max_size=6) | st.text("0189:-+ ").map(str.encode))
def test_any_header_gives_a_bounded_rest(place, inserted):
    value = DATE[:place] + inserted + DATE[place:]
    assert 0 <= (retry_after_s(value, b"") or 0) <= MAX_RETRY_AFTER_S

"""What is sent to each endpoint, and how its answers are read. The shapes are real engines'."""

import base64
import json
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mock_server import data, event, usage
from stallscope import InputError, Load, bench, compare, diagnose, export
from stallscope.load.traffic.images import image_url
from stallscope.load.wire.answer import Answer
from stallscope.load.wire.apis import APIS
from stallscope.load.wire.stream import DocumentParser, StreamError, StreamParser
from stallscope.report.results import latency
from support import measure, stallscope_json, warns


def typed(kind, **fields):
    return f"event: {kind}\n".encode() + data({"type": kind, **fields})


COUNTS = {"input_tokens": 9, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 4}}
OF_MESSAGE = {"input_tokens": 5, "cache_read_input_tokens": 4}
STREAMS = {
    "responses": [
        typed("response.created", response={"status": "in_progress", "usage": None}),
        typed("response.reasoning_text.delta", delta="hm"),
        *[typed("response.output_text.delta", delta="ab")] * 2,
        typed("response.output_text.done", text="abab"),
        typed("response.incomplete", response={"status": "incomplete", "usage": COUNTS}),
    ],
    "messages": [
        typed("message_start", message={"content": [], "usage": OF_MESSAGE | {"output_tokens": 1}}),
        typed("ping"),
        typed("content_block_delta", delta={"type": "thinking_delta", "thinking": "hm"}),
        *[typed("content_block_delta", delta={"type": "text_delta", "text": "ab"})] * 2,
        typed("message_delta", delta={"stop_reason": "max_tokens"}, usage={"output_tokens": 3}),
        typed("message_stop"),
    ],
}
USAGE = {"prompt_tokens": 9, "completion_tokens": 3}
DOCUMENTS = {
    "chat": {
        "choices": [{"message": {"content": "abab"}, "finish_reason": "stop"}],
        "usage": USAGE,
    },
    "completions": {"choices": [{"text": "abab", "finish_reason": "length"}], "usage": USAGE},
    "responses": {
        "status": "completed",
        "output": [{"type": "reasoning"}, {"content": [{"type": "output_text", "text": "abab"}]}],
        "usage": COUNTS,
    },
    "messages": {
        "content": [{"type": "text", "text": "abab"}],
        "stop_reason": "end_turn",
        "usage": OF_MESSAGE | {"output_tokens": 3},
    },
}
EMBEDDED = {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 40}}


def rows(*documents):
    Path("rows.jsonl").write_text("".join(json.dumps(one) + "\n" for one in documents))
    return "rows.jsonl"


def pool(mock, **load):
    return bench(mock.url, Load(**{"endpoint": "embeddings", **load}), html=False)


@pytest.mark.parametrize("endpoint", STREAMS)
def test_a_stream_of_another_api_gives_the_figures_of_a_chat(mock, endpoint):
    mock.script = lambda _: STREAMS[endpoint]
    result = measure(mock, endpoint=endpoint, requests=2, turns=2)
    (stage,) = result.stages
    assert mock.paths[-1] == f"/v1/{endpoint}"
    assert (stage.requests.ok, stage.output_tokens, stage.input_length.real.mean) == (2, 6, 9)
    assert (stage.ttft_ms.count, stage.chunk_gap_ms.count) == (2, 4)
    assert result.prefix_cache.hit_share == pytest.approx(4 / 9)
    sent = mock.bodies[1]
    assert sent[APIS[endpoint].length_field] == 3 and "stream_options" not in sent
    assert (sent.get("input") or sent["messages"])[1]["content"] == "abab"


@pytest.mark.parametrize("endpoint", DOCUMENTS)
def test_an_answer_that_is_not_streamed_has_no_first_token(mock, endpoint):
    mock.owner, mock.document = "vllm", lambda body: DOCUMENTS[endpoint]
    result = measure(mock, endpoint=endpoint, stream=False, requests=2, turns=2, slo="e2e=60s")
    (stage,) = result.stages
    assert (stage.e2e_ms.count, stage.output_tokens, stage.input_length.real.mean) == (2, 6, 9)
    spreads = stage.ttft_ms, stage.first_answer_ms, stage.tpot_ms, stage.chunk_gap_ms
    assert not any(spread.count for spread in spreads)
    assert result.slo.met and not warns(result, "answer")
    assert all(body["stream"] is False and "stream_options" not in body for body in mock.bodies)
    assert "abab" in json.dumps(mock.bodies[1])
    assert "TTFT" not in repr(latency.blocks(result)) + latency.headline(result)


def test_a_row_turns_its_own_stream_off_and_only_e2e_judges_it(mock):
    mock.document = lambda body: DOCUMENTS["completions"]
    own = {"prompt": "a", "stream": False, "stream_options": {"include_usage": True}}
    dataset = rows(own, {"prompt": "b", "stream": True})
    (stage,) = measure(mock, dataset=dataset, slo="first_answer=1ms").stages
    assert [(b["stream"], "stream_options" in b) for b in mock.bodies] == [
        (False,) * 2,
        (True,) * 2,
    ]
    assert (stage.e2e_ms.count, stage.ttft_ms.count) == (2, 1)
    assert stage.goodput.missed == {"first_answer": 1}
    measure(mock, dataset=dataset, stream=False)
    assert mock.bodies[-1]["stream"] is False


def test_embeddings_count_inputs_and_their_tokens(mock):
    mock.document = lambda body: EMBEDDED
    arguments = "--endpoint", "embeddings", "--inputs", 4, "--input-tokens", 8, "--requests", 3
    (stage,) = stallscope_json("bench", mock.url, *arguments)["stages"]
    texts = [text for body in mock.bodies for text in body["input"]]
    assert [len(text.split()) for text in set(texts)] == [8] * 12
    assert set(mock.bodies[0]) == {"model", "input"}
    assert stage["inputs_per_s"] == pytest.approx(4 * stage["requests_per_s"])
    assert stage["input_tokens_per_s"] == pytest.approx(40 * stage["requests_per_s"])
    assert (stage["output_tokens"], stage["ttft_ms"]["count"]) == (0, 0)


@pytest.mark.parametrize(
    "ranking",
    [
        {"results": [{"index": 0, "relevance_score": 1}], "usage": {"total_tokens": 14}},
        [{"index": n, "score": 1, "meta_info": {"prompt_tokens": 7}} for n in range(2)],
    ],
)
def test_a_ranking_takes_a_datasets_rows_once_as_its_documents(mock, ranking):
    mock.document = lambda body: ranking
    dataset = rows(*({"text": text} for text in "abcd"))
    (stage,) = pool(mock, endpoint="rerank", inputs=2, dataset=dataset).stages
    assert [body["documents"] for body in mock.bodies] == [["a", "b"], ["c", "d"]]
    assert (stage.requests.ok, stage.input_length.real.mean) == (2, 14)


@pytest.mark.parametrize(
    ("answer", "failure"),
    [({"data": []}, "empty"), (b"<html>", "bad-stream"), ({"error": "no"}, "error-event")],
)
def test_a_document_without_a_result_is_a_failure(mock, answer, failure):
    mock.document = lambda body: answer
    assert pool(mock, requests=1).stages[0].requests.failures == {failure: 1}


def test_a_mixture_of_kinds_is_diagnosed_compared_and_exported(mock):
    mock.document = lambda body: EMBEDDED if "input" in body else DOCUMENTS["chat"]
    Path("mix.toml").write_text(
        '[a]\n[b]\nstream = false\n[c]\nendpoint = "embeddings"\ninputs = 2'
    )
    mixed = diagnose(mock.url, Load(mix="mix.toml", requests=6), out="mixed")
    figures = [(c.ttft_ms.count, c.inputs_per_s is None) for c in mixed.stages[0].classes]
    assert figures == [(2, True), (0, True), (0, False)]
    assert mixed.assessment == "unknown" and "metrics were not seen" in mixed.verdict
    diagnose(mock.url, Load(endpoint="embeddings", requests=3), out="pooled")
    assert "output_tokens_per_s" not in compare("pooled", "mixed").metrics
    for run, kind in [(run, kind) for run in ("mixed", "pooled") for kind in ("vllm", "otlp")]:
        export(run, kind, out=f"{run}.{kind}")
    timed = [
        json.loads(Path(f"{r}.vllm").read_text()).get("mean_ttft_ms") for r in ("mixed", "pooled")
    ]
    assert timed[0] > 0 and timed[1] is None


def test_nothing_is_drawn_from_an_engine_that_counts_only_some_of_the_inputs(mock):
    mock.owner, mock.document = "vllm", lambda body: EMBEDDED
    page = "vllm:num_requests_running 0\nvllm:e2e_request_latency_seconds_count {}\n"
    mock.pages["/metrics"] = lambda: page.format(len(mock.bodies) // 2).encode()
    result = diagnose(mock.url, Load(endpoint="embeddings", requests=20), html=False)
    assert "several engines" in result.verdict and not result.budget


@given(st.integers(1, 40), st.integers(1, 40))
def test_an_image_is_a_png_of_its_size(width, height):
    png = base64.b64decode(image_url((width, height), "key").removeprefix("data:image/png;base64,"))
    assert png[1:4] == b"PNG" and struct.unpack(">II", png[16:24]) == (width, height)
    assert len(zlib.decompress(png[41:-16])) == height * (3 * width + 1)


@pytest.mark.parametrize(
    ("endpoint", "kind"),
    [("chat", "image_url"), ("responses", "input_image"), ("messages", "image")],
)
def test_each_request_has_new_images_in_its_endpoints_form(mock, endpoint, kind):
    mock.document = lambda body: DOCUMENTS[endpoint]
    measure(mock, endpoint=endpoint, stream=False, requests=2, images=2, image_size="16x8")
    parts = [
        part for b in mock.bodies for part in (b.get("input") or b["messages"])[0]["content"][1:]
    ]
    assert [part["type"] for part in parts] == [kind] * 4
    assert len(set(map(json.dumps, parts))) == 4


def test_an_images_tokens_are_not_taken_for_a_template(mock):
    mock.script = lambda _: [event() * 3, event("", "stop"), usage(3, prompt_tokens=900)]
    load = {"requests": 2, "input_tokens": 4, "output_tokens": 3}
    states = [
        {line.state for line in diagnose(mock.url, Load(**load, images=n), html=False).budget}
        for n in (0, 1)
    ]
    assert ["template" in one for one in states] == [True, False]


def test_a_message_has_its_system_prompt_apart_and_stays_out_of_the_cache(mock):
    mock.owner, mock.script = "llamacpp", lambda _: STREAMS["messages"]
    measure(mock, endpoint="messages", dataset=rows({"system": "Be brief.", "prompt": "Hi"}))
    (body,) = mock.bodies
    assert body["system"] == [{"type": "text", "text": "Be brief."}] and "cache_prompt" not in body
    assert len(body["messages"][0]["content"].split()) == 5
    assert mock.headers[0]["anthropic-version"]


@pytest.mark.parametrize(
    ("load", "said"),
    [
        ({"inputs": 2}, "--inputs needs"),
        ({"endpoint": "rerank", "turns": 2}, "takes no --turns"),
        ({"endpoint": "completions", "images": 1}, "--images needs"),
        ({"image_size": 64}, "--image-size needs"),
        ({"images": 1, "image_size": "0x5"}, "WIDTHxHEIGHT"),
        ({"stream": "no"}, "true or false"),
        ({"extra_body": {"stream": False}}, "--no-stream"),
        ({"stream": False, "slo": "e2e=1s,tpot=9ms"}, "only e2e, not tpot"),
    ],
)
def test_options_that_do_not_go_together_are_refused(mock, load, said):
    with pytest.raises(InputError, match=said):
        bench(mock.url, Load(**load))
    assert not mock.bodies


NAMES = """type delta text response status usage output content message choices data results error
input_tokens output_tokens prompt_tokens stop_reason meta_info""".split()  # noqa: SIM905
LEAVES = st.none() | st.integers(-2, 2**33) | st.sampled_from(["", "text", "completed", "error"])
JSON = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner),
    max_leaves=8,
)


@given(JSON)
def test_any_json_is_read_or_fails_the_request(document):
    for api in APIS.values():
        chunks = []
        answer = Answer(0, chunks.append)
        with suppress(StreamError):
            StreamParser(answer, api.event).feed(data(document), 0)
            whole = DocumentParser(answer, api.document)
            whole.feed(json.dumps(document).encode(), 1)
            whole.close(1)
        assert answer.tokens == sum(chunk.tokens for chunk in chunks) >= 0

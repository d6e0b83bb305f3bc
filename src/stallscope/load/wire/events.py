"""The fields that matter in a chat's or a completion's events. Decoding skips all the others."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from stallscope.load.checks import MAX_CHOICES

Tokens = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]
_Millis = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class Delta(msgspec.Struct, gc=False):
    content: object = None
    refusal: object = None
    reasoning: object = None
    reasoning_content: object = None
    tool_calls: object = None
    function_call: object = None


class Logprobs(msgspec.Struct, gc=False):
    """One entry for each token: `content` in a chat, `tokens` in a completion."""

    content: list[msgspec.Raw] | None = None
    tokens: list[msgspec.Raw] | None = None


class Choice(msgspec.Struct, gc=False):
    index: Annotated[int, msgspec.Meta(ge=0, lt=MAX_CHOICES)] | None = None
    text: str | None = None
    delta: Delta | None = None
    # In place of `delta`, if the answer is not streamed.
    message: Delta | None = None
    logprobs: Logprobs | None = None
    token_ids: list[msgspec.Raw] | None = None
    finish_reason: str | None = None


class PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: Tokens | None = None


class CompletionDetails(msgspec.Struct, gc=False):
    reasoning_tokens: Tokens | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None


class Timings(msgspec.Struct, gc=False):
    prompt_ms: _Millis | None = None
    predicted_ms: _Millis | None = None
    predicted_n: Tokens | None = None
    draft_n: Tokens | None = None
    draft_n_accepted: Tokens | None = None


class RequestMetrics(msgspec.Struct, gc=False):
    # Counted from when the request was first scheduled, so without its time in the queue.
    time_to_first_token_ms: _Millis | None = None
    generation_time_ms: _Millis | None = None


class Event(msgspec.Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    metrics: RequestMetrics | None = None
    prompt_progress: object = None
    error: object = None
    # Older servers send an error as an event of its own kind.
    kind: object = msgspec.field(default=None, name="object")


Decode = Callable[[bytes], Event]
decode_event: Decode = msgspec.json.Decoder(Event).decode

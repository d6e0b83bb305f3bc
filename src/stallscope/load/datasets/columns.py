"""What datasets call their columns. Letter case, spaces and hyphens do not matter."""

import re
from collections.abc import Container, Iterable
from functools import lru_cache

from stallscope.run.quantities import TIME_UNITS, UNIT_FORMS

# Each in the order of preference.
PROMPT = (
    *("prompt", "prompts", "text_input", "question", "instruction", "query", "text", "input"),
    *("content", "message"),
)
# The first of those name a whole prompt, and the others may name a part of one.
WHOLE_PROMPT = PROMPT[:3]
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
CONVERSATION = ("conversations", "conversation", "messages", "turns")
INPUT_TOKENS = (
    *("input_length", "request_tokens", "input_tokens", "prompt_tokens", "contexttokens"),
    *("num_prefill_tokens", "input_len", "prompt_len", "prompt_length", "num_input_tokens"),
    *("request_num_prefill_tokens", "prompt_token_count", "prefill_tokens", "num_prompt_tokens"),
)
# What a request allows, and what its answer had.
LIMIT_TOKENS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
ANSWER_TOKENS = (
    *("output_tokens", "output_length", "output_len", "output_tokens_count", "response_tokens"),
    *("completion_tokens", "generatedtokens", "num_decode_tokens", "num_output_tokens"),
    *("request_num_decode_tokens", "completion_token_count", "decode_tokens"),
)
OUTPUT_TOKENS = (*LIMIT_TOKENS, *ANSWER_TOKENS)
BODY, BLOCK_SIZE, REQUEST_ID = "body", "block_size", "request_id"
BLOCKS = ("hash_ids", "block_hash_ids")
# A row with one of these adds up several requests.
REQUEST_COUNT = (
    *("requests", "api_requests", "total_requests", "num_requests", "request_count"),
    *("successful_requests", "num_model_requests", "count"),
)
# Columns that tell a format.
VIDUR = frozenset({"num_prefill_tokens", "request_num_prefill_tokens", "prompt_token_count"})
BAILIAN = frozenset({"chat_id", "parent_chat_id"})
LOGGED = frozenset(
    {"starttime", "call_type", "cache_hit", "model_group", "spend", "spend_(usd)", "response_cost"}
)

ARRIVAL = (
    *("timestamp", "time_stamp", "@timestamp", "unix_timestamp", "arrived_at", "arrival_time"),
    *("arrivaltime", "arrival_timestamp", "arrival", "start_time", "starttime", "started_at"),
    *("sent_at", "send_time", "request_timestamp", "request_arrived_at"),
)
# The time since the request before.
GAP = ("request_inter_arrival_delay", "inter_arrival_time", "inter_request_time")
# These may hold something else, and count only where they read as a time.
_MAYBE_ARRIVAL = ("ts", "time", "unix_time", "datetime", "date_time", "created_at", "created")
# Each with the unit that it states, or else with "".
TIME = {
    name: unit
    for stem in (*ARRIVAL, *GAP, *_MAYBE_ARRIVAL)
    for name, unit in (
        *(
            (form.format(stem, word), unit)
            for word, unit in TIME_UNITS.items()
            for form in UNIT_FORMS
        ),
        (stem, ""),
    )
    if name != f"{stem}s"
} | {"timestamps": ""}
REQUEST = frozenset({*PROMPT, *CONVERSATION, *INPUT_TOKENS, BODY})
KNOWN = REQUEST | {*SYSTEM, *OUTPUT_TOKENS, *TIME, *BLOCKS}
# For names in camel case, such as promptTokens.
_WITH_SEPARATORS = {
    name.replace("_", ""): name
    for name in (
        *(*INPUT_TOKENS, *OUTPUT_TOKENS, *BLOCKS, *BAILIAN, *LOGGED, *REQUEST_COUNT, *GAP),
        *(BLOCK_SIZE, REQUEST_ID, "arrived_at"),
    )
    if name != "starttime"
}

# Columns that go before the question in a prompt, and after it.
BEFORE = re.compile(
    r"(?:(?:retrieved|source|input|long|chat|conversation|sql|db)_)?"
    r"(?:context|ctx|passage|document|doc|article|paragraph|story|background|evidence|premise"
    r"|history|schema|table|chunk|transcript|tool|function|few_?shot|example)s?(?:_text|_?\d+)?"
)
AFTER = re.compile(
    r"inputs?|user_input|hypothesis|starter_code|(?:answer_)?(?:choices|options)|endings"
    r"|(?:choice|option)_?[a-j\d]|op[a-d]"
)
MEDIA = re.compile(r"(?:image|img|audio|video)s?(?:_(?:url|path|file|base64)s?|_?\d+)?")
# Metadata and outputs, which are never part of a prompt.
NOT_PROMPT = re.compile(
    r"answer|respons|output|completion|solution|target|label|reference|chosen|rejected|reply"
    r"|explanation|rationale|reasoning|summar|highlight|generat|expected|truth|gold|result|rubric"
    r"|meta|comment|categor|license|user_agent|(?:^|_)(?:id|url|test|tests|notes?|tags?)(?:_|$)"
)


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    plain = re.sub(r"[\s_-]+", "_", name.strip().lower())
    return _WITH_SEPARATORS.get(plain.replace("_", ""), plain)


def first_of(present: Container[str], names: Iterable[str]) -> str | None:
    for name in names:
        if name in present:
            return name
    return None


def named_columns(option: str | None) -> tuple[str, ...]:
    """The normalised names in `--column`."""
    return tuple(plain_name(name) for name in (option or "").split(",") if name.strip())

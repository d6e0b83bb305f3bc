"""What datasets call their columns. Letter case, spaces and hyphens do not matter."""

import re
from functools import lru_cache

# Each in the order of preference.
PROMPT = (
    *("prompt", "prompts", "text_input", "question", "instruction", "query", "text", "input"),
    *("content", "message"),
)
SYSTEM = ("system", "system_prompt")
CONVERSATION = ("conversations", "conversation", "messages", "turns")
INPUT_TOKENS = ("input_length", "request_tokens", "input_tokens", "prompt_tokens", "contexttokens")
OUTPUT_TOKENS = (
    *("max_tokens", "max_completion_tokens", "max_new_tokens", "output_tokens", "output_length"),
    *("output_len", "output_tokens_count", "response_tokens", "completion_tokens"),
    "generatedtokens",
)
TIME = ("timestamp_s", "timestamp_ms", "timestamp")
BODY, BLOCKS = "body", "hash_ids"

KNOWN = frozenset({*PROMPT, *SYSTEM, *CONVERSATION, *INPUT_TOKENS, *OUTPUT_TOKENS, *TIME})
KNOWN |= {BODY, BLOCKS}


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())

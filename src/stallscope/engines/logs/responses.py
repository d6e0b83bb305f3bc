"""The HTTP statuses that a server logs for its inference requests."""

from stallscope.engines.logs.rules import PREFIX_CHARS, pattern
from stallscope.engines.logs.start import Start

# Not health checks, which answer 503 all through a good start.
_PATH = (
    r"[\w/.-]{0,99}/(?:completions?|responses|messages|generate|embeddings?|invocations|rerank"
    r"|score|transcriptions)(?:\?[^\s\"]{0,99})?"
)
# Uvicorn's, that of vLLM's Rust front end, and llama.cpp's.
_ACCESS = (
    rf"\S{{1,60}} - \"POST {_PATH} HTTP/[\d.]{{1,3}}\" <I>",
    rf"HTTP response .{{0,80}}?method=POST uri=\"{_PATH}\" .{{0,40}}?status=<I>",
    rf"srv +log_server_r\w{{0,9}}: (?:done )?request: POST {_PATH} \S{{1,60}} <I>",
)
_MESSAGE = pattern(rf"(?:INFO: +)?(?:{'|'.join(_ACCESS)})")
_BARE = pattern(rf"INFO: +{_ACCESS[0]}")


def note_response(start: Start, text: str, *, is_message: bool) -> None:
    """Within a message of the engine only its start counts, since it may quote a prompt."""
    if "POST " not in text:
        return
    found = _MESSAGE.match(text) if is_message else _BARE.search(text, 0, 2 * PREFIX_CHARS)
    if found and 100 <= (status := int(found[found.lastindex or 0])) < 600:
        start.tally.statuses[status] += 1

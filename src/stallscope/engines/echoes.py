"""Removes quoted prompts and outputs from a server's error, and keeps the common words of errors.

A server may quote them truncated or escaped, so they are matched word by word.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from stallscope.engines.secret_words import HIDDEN

_COMMON = frozenset(
    """
    abort aborted accepted access additional address after allocate allocated allocation allow
    allowed already also answer argument arguments array assert assertion attempt authentication
    available batch because been before between block blocks body boolean broken buffer busy cache
    call cancelled cannot capacity characters chat closed code completion completions compute
    connection contain contains content context core could cuda dead decode denied device died does
    down during either empty enabled encountered engine error errors event exceed exceeded exceeds
    exist expected extra failed failure fatal fault field fields format found free from full
    function gateway generation given grammar greater have hidden however illegal image increase
    increasing index input inputs instead integer internal invalid issue json kernel killed large
    larger launch least length less limit loading logprobs long longer lower many maximum memory
    message messages method missing model more most must name nccl negative none null number object
    only option output overloaded parameter parameters parse permitted please positive process
    prompt property provided quota range rate received recognized reduce refused request requested
    requests required reset response role runtime same sampling schema segmentation server service
    should shutting size slot small stream string supported temperature template text than that
    there this timed timeout token tokens tool total tried type unable unavailable unexpected
    unknown unrecognized unsupported upstream used using valid validation value values were when
    while whole with without worker your
    """.split()  # noqa: SIM905
)
# Field names of OpenAI's API and the engines' extensions. A request's own fields count too.
_FIELDS = frozenset(
    """
    cache_prompt cache_salt chat_template chat_template_kwargs continuous_usage_stats ignore_eos
    include_usage logit_bias max_completion_tokens max_model_len max_new_tokens max_tokens
    min_tokens response_format stream_options tool_choice top_k top_logprobs top_p
    """.split()  # noqa: SIM905
)
_LONGEST_HARMLESS = 3
_EXCEPTION = re.compile(r"[A-Z][A-Za-z]{0,40}(?:Error|Exception)")
# A name such as `cache_salt` is one word, so a prompt with "salt" in it does not hide it.
_WORD = re.compile(
    r"(?P<non_ascii>(?:\\+[uU][\da-fA-F]{4}|\\+x\w\w|[^\0-\x7f])+)|\\+[nrt]"
    r"|[A-Za-z\d]+(?:_+[A-Za-z\d]+)*"
)
_BETWEEN_WORDS = re.compile(r"[^a-z\d]+")
_NOT_PROMPTS = ("model", "role", "type")


def without_echo(text: str, request: bytes) -> str:
    """`request` is the JSON body that was sent."""
    sent, fields = request.decode(errors="replace"), set()
    with suppress(msgspec.DecodeError, RecursionError):
        body = msgspec.json.decode(sent)
        sent, fields = "\n".join(_texts(body)), set(body) if isinstance(body, dict) else set()
    for run in reversed(_echoes(text, sent)):
        harmless = all(_is_harmless(word) or word[0] in fields for word in run)
        if len(run) > 2 * _LONGEST_HARMLESS or not harmless:
            text = text[: run[0].start()] + HIDDEN + text[run[-1].end() :]
    return text


def only_common_words(text: str) -> str:
    """For a text that may quote what we do not have: an output, or another client's prompt."""
    hidden = _WORD.sub(lambda word: word[0] if _is_harmless(word) else "\0", text)
    # Common words between two hidden ones are probably part of the quotation too.
    return re.sub(r"(?s)\0(?:.*\0)?", HIDDEN, hidden)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from () if name in _NOT_PROMPTS else _texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from [str(item)] if isinstance(item, int) else _texts(item)


def _echoes(text: str, sent: str) -> list[list[re.Match[str]]]:
    """Runs of words that were sent in that order. A long prompt holds most single words."""
    non_ascii, sent = not sent.isascii(), _normalised(sent)
    runs: list[list[re.Match[str]]] = []
    last = None
    for word in _WORD.finditer(text):
        if word[0][0] == "\\" and not word["non_ascii"]:
            continue
        if not (non_ascii if word["non_ascii"] else _normalised(word[0]) in sent):
            last = None
            continue
        if last and (
            last["non_ascii"] or word["non_ascii"] or _normalised(f"{last[0]} {word[0]}") in sent
        ):
            runs[-1].append(word)
        else:
            runs.append([word])
        last = word
    return runs


def _normalised(text: str) -> str:
    return _BETWEEN_WORDS.sub(" ", text.lower())


def _is_harmless(word: re.Match[str]) -> bool:
    text = word[0]
    known = text.lower() in _COMMON or text in _FIELDS or bool(_EXCEPTION.fullmatch(text))
    return not word["non_ascii"] and (known or len(text) <= _LONGEST_HARMLESS)

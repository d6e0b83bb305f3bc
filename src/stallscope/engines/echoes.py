"""Takes prompts and answers out of a server's error, and leaves the words that errors are made of.

A server may quote them cut, escaped or in part, so they are looked for word by word.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby

import msgspec

from stallscope.engines.secret_words import HIDDEN

_COMMON = frozenset(
    """
    abort aborted access address after allocate allocated allocation allowed already answer argument
    assert assertion attempt authentication available batch because been before block blocks body
    broken buffer busy cache call cancelled cannot capacity chat closed code completion completions
    compute connection content context core could cuda dead decode denied device died does down
    during either empty encountered engine error errors event exceed exceeded exceeds expected
    failed failure fatal fault field format found free from full function gateway generation
    grammar greater have hidden however illegal image increase increasing index input internal
    invalid issue json kernel killed large larger launch least length less limit loading logprobs
    long longer many maximum memory message messages method missing model more must name nccl none
    number object only output overloaded parameter parse please process prompt quota range rate
    reduce refused request requested requests required reset response role runtime sampling schema
    segmentation server service should shutting size slot small stream string supported template
    text than that this timed timeout token tokens tool total tried type unable unavailable
    unexpected unknown unsupported upstream used valid validation value while with worker your
    """.split()  # noqa: SIM905
)
_LONGEST_HARMLESS = 3
_EXCEPTION = re.compile(r"[A-Z][A-Za-z]{0,40}(?:Error|Exception)")
_WORD = re.compile(r"(?P<foreign>(?:\\+[uU][\da-fA-F]{4}|\\+x\w\w|[^\0-\x7f])+)|\\+[nrt]|[^\W_]+")
_NOT_PROMPTS = ("model", "role", "type")


def without_echo(text: str, request: bytes) -> str:
    """`request` is the JSON body that was sent."""
    sent = request.decode(errors="replace")
    with suppress(msgspec.DecodeError, RecursionError):
        sent = "\n".join(_texts(msgspec.json.decode(sent)))
    sent, foreign = sent.lower(), not sent.isascii()
    return _without(text, lambda word: foreign if word["foreign"] else word[0].lower() in sent)


def only_common_words(text: str) -> str:
    """For a text that may quote what we do not have: an answer, or another client's prompt."""
    hidden = _WORD.sub(lambda word: word[0] if _is_harmless(word) else "\0", text)
    # The common words between two hidden ones are likely to be the quotation's too.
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


def _without(text: str, was_sent: Callable[[re.Match[str]], bool]) -> str:
    words = [word for word in _WORD.finditer(text) if word["foreign"] or word[0][0] != "\\"]
    runs = [list(run) for echoed, run in groupby(words, was_sent) if echoed]
    for run in reversed(runs):
        if len(run) > 2 * _LONGEST_HARMLESS or not all(map(_is_harmless, run)):
            text = text[: run[0].start()] + HIDDEN + text[run[-1].end() :]
    return text


def _is_harmless(word: re.Match[str]) -> bool:
    text = word[0]
    known = text.lower() in _COMMON or bool(_EXCEPTION.fullmatch(text))
    return not word["foreign"] and (known or len(text) <= _LONGEST_HARMLESS)

"""Reads the rows of a request trace or of a gateway's log, which give lengths in tokens."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from stallscope.errors import InputError
from stallscope.load.datasets import blocks, columns, gateway
from stallscope.load.datasets.columns import first_of
from stallscope.load.datasets.entries import Entry
from stallscope.load.datasets.numbers import read_count
from stallscope.run.manifest import POOLING
from stallscope.units import counted

# As databases and data frames write an empty cell.
_NULLS = frozenset({"null", "\\n", "none", "nan", "n/a", "na", "<na>", "-"})
_MAYBE_OUTPUT = re.compile(r"(?=.*(?:out|decod|complet|gen|respon|answer)).*(?:tok|len)|osl$")
_MAYBE_TIME = re.compile(r"stamp|date|arriv|offset|_at$|^t$|^(?:\w+_)?(?:start|end|request)_?time")
_WITH_ANSWERS = columns.VIDUR | columns.BAILIAN | columns.LOGGED


class Layout(NamedTuple):
    """The columns that a row has, by their meaning."""

    prompt: str
    answer: str | None
    blocks: str | None
    requests: str | None
    logged: bool


@lru_cache(maxsize=256)
def layout_of(header: tuple[str, ...]) -> Layout | None:
    """None if the row has no prompt's length."""
    names = set(map(columns.plain_name, header))
    if not (prompt := first_of(names, columns.INPUT_TOKENS)):
        return None
    answer = first_of(names, (*columns.ANSWER_TOKENS, *columns.LIMIT_TOKENS))
    count, logged = first_of(names, columns.REQUEST_COUNT), not names.isdisjoint(columns.LOGGED)
    return Layout(prompt, answer, first_of(names, columns.BLOCKS), count, logged)


class Trace:
    """One file's rows of lengths. With `lengths_only`, a log's messages are not sent."""

    def __init__(self, lengths_only: bool, endpoint: str) -> None:
        self._endpoint = endpoint
        self._lengths_only = lengths_only
        self._first: tuple[str, ...] = ()
        self._lacks_answers = False
        self._stated_block_tokens = self._partial_texts = 0
        self._models: dict[str, None] = {}

    def takes(self, layout: Layout, cells: Mapping[str, object]) -> bool:
        """A length beside a prompt only describes it."""
        if self._lengths_only:
            return True
        if not cells.keys().isdisjoint((*columns.PROMPT, columns.BODY)):
            return False
        return layout.logged or cells.keys().isdisjoint(columns.CONVERSATION)

    def read(self, layout: Layout, cells: dict[str, Any]) -> Entry | str:
        """The request, or why the row is skipped."""
        answers = self._endpoint not in POOLING
        layout = layout if answers else layout._replace(answer=None)
        if not self._first:
            self._first, self._lacks_answers = tuple(cells), answers and layout.answer is None
        if (requests := _count(cells, layout.requests) or 0) > 1:
            raise InputError(f"it adds up {requests:,} requests; {gateway.ASK_FOR_REQUESTS}")
        if layout.logged and (reason := gateway.not_served(cells, self._endpoint)):
            return reason
        prompt, answer = _count(cells, layout.prompt), _count(cells, layout.answer)
        if prompt is None and not layout.logged:
            raise InputError(f"{layout.prompt} is empty; remove the rows that are not requests")
        # Traces keep the requests that failed, with a length of 0 or none.
        if not prompt or answer == 0 or (not answer and layout.answer in columns.ANSWER_TOKENS):
            return "with a length of 0 or none"
        streamed = gateway.was_streamed(cells) if layout.logged or "stream" in cells else True
        if layout.logged:
            if len(self._models) < 2 and (model := gateway.model_of(cells)):
                self._models[model] = None
            if answers and not self._lengths_only and (request := gateway.logged_request(cells)):
                if gateway.is_whole(request, prompt):
                    return Entry(body=request, output_tokens=answer or 0, streamed=streamed)
                self._partial_texts += 1
        ids = self._blocks(layout.blocks, cells) if layout.blocks in cells else ()
        return Entry(input_tokens=prompt, output_tokens=answer or 0, blocks=ids, streamed=streamed)

    def _blocks(self, name: str, cells: Mapping[str, object]) -> Sequence[int | str]:
        if size := _count(cells, columns.BLOCK_SIZE):
            if self._stated_block_tokens not in (0, size):
                raise InputError(f"block_size is {size}, but {self._stated_block_tokens} above")
            self._stated_block_tokens = size
        return () if _is_null(cells[name]) else blocks.read_blocks(name, cells[name])

    def block_tokens(self, entries: Sequence[Entry]) -> tuple[int | None, bool]:
        """The tokens behind one hash id, and whether the file shows it."""
        if not (hashed := [entry for entry in entries if entry.blocks]):
            return None, True
        if self._stated_block_tokens:
            return self._stated_block_tokens, True
        bailian = not columns.BAILIAN.isdisjoint(self._first)
        usual = blocks.BAILIAN_TOKENS if bailian else blocks.MOONCAKE_TOKENS
        return blocks.infer_block_tokens(hashed, usual)

    def notes(self, lacks_times: bool) -> Iterator[str]:
        """Where the replay may differ from what the file records."""
        unread = [name[:80] for name in self._first if name not in columns.KNOWN]
        if self._lacks_answers:
            if name := next(filter(_MAYBE_OUTPUT.match, unread), None):
                yield f"{name} was not read; if it is the answer's length, call it output_tokens"
            elif not _WITH_ANSWERS.isdisjoint(self._first):
                yield "the answers' lengths are missing, so --output-tokens or its default applies"
        for name in list(filter(_MAYBE_TIME.search, unread))[:lacks_times]:
            yield f"{name} was not read; if requests arrived then, call it arrival_time"
        if len(self._models) > 1:
            yield "the requests for several models, such as {} and {}, all go to one".format(
                *self._models
            )
        if self._partial_texts:
            prompts = counted(self._partial_texts, "prompt")
            yield f"made-up text of the logged length replaces {prompts} not logged as whole text"


def _count(cells: Mapping[str, object], name: str | None) -> int | None:
    if name is None or name not in cells or _is_null(cells[name]):
        return None
    return read_count(name, cells[name])


def _is_null(value: object) -> bool:
    return value.lower() in _NULLS if isinstance(value, str) else value != value

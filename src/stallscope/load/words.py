"""Synthetic text of a given number of tokens."""

import bisect
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from stallscope.errors import InputError
from stallscope.extras import install_command
from stallscope.run.inputs import read_input

# Common enough to be one token each in the usual tokenizers.
_WORDS = """
about after air animal answer area back ball bank bird black blue board boat body book box bread
bridge building call car case change child city class cloud cold color country cup dark day deep
dog door dream early earth east end face fall family farm fast field fire fish floor food forest
friend game garden glass gold green ground group hand hard head heart high hill home horse hour
house ice idea island key king lake land large letter light line long map market milk money month
moon morning music name night north number ocean old open page paper park people picture place
plant power question rain red river road rock room salt sand school sea season ship short sky
small snow song sound south space spring star stone story street summer sun table time town train
tree voice wall warm water west white wind window winter wood word work world year young
""".split()  # noqa: SIM905
_WORD_OF_BYTE = (_WORDS * 2)[:256]
_CHARACTERS_PER_TOKEN = 4
_MAX_TOKENIZER_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Words:
    """Without a tokenizer, a word stands for a token."""

    tokenizer: Any = None

    def text(self, tokens: int, key: str, *, follows: bool = False) -> str:
        """The same key gives the same text anywhere. One that `follows` starts with a space."""
        picks = hashlib.shake_128(key.encode()).digest(tokens)
        text = " " * follows + " ".join(map(_WORD_OF_BYTE.__getitem__, picks))
        if not self.tokenizer or (excess := self.count(text) - tokens) <= 0:
            return text
        # Each word is at least one token, so the cut lies among the last `excess` words.
        start = len(text.rsplit(" ", excess)[0]) if excess < tokens else 0
        kept = self.count(text[start:]) - excess
        return text[
            : bisect.bisect_left(
                range(len(text)), kept, start, key=lambda n: self.count(text[start:n])
            )
        ]

    def count(self, text: str) -> int:
        """An estimate, without a tokenizer."""
        if self.tokenizer:
            return len(self.tokenizer.encode(text, add_special_tokens=False))
        return -(-len(text) // _CHARACTERS_PER_TOKEN)


def load_words(path: str | os.PathLike[str] | None) -> Words:
    if path is None:
        return Words()
    file = Path(path, "tokenizer.json") if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise InputError(f"--tokenizer takes a local tokenizer.json or its folder; {file} is none")
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise InputError(
            f"--tokenizer needs the `tokenizer` extra; run: {install_command('tokenizer')}"
        ) from error
    content = read_input(file, _MAX_TOKENIZER_BYTES)
    try:
        spec = msgspec.json.decode(content) | {"truncation": None, "padding": None}
        tokenizer: Any = Tokenizer.from_str(msgspec.json.encode(spec).decode())
        # From version 1.0, only a compiled tokenizer encodes. vLLM's environment has an older one.
        return Words(tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer)
    except Exception as error:  # The library raises the bare class.
        raise InputError(f"{file} is not a tokenizer.json: {error}") from error

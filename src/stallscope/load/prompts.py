"""Synthetic prompts and the request bodies that carry them."""

import random
import secrets

import msgspec

from stallscope.engines.engine import Engine
from stallscope.run.manifest import Workload

# Common enough to be one token each in the usual tokenizers, so no tokenizer is needed.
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

_PATHS = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}


class Post(msgspec.Struct, frozen=True):
    path: str
    body: bytes
    max_tokens: int


def prompt_text(words: int, seed: str) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


class Posts:
    """Makes request bodies. A prompt depends only on the workload's seed and the given key."""

    def __init__(self, workload: Workload, engine: Engine) -> None:
        self._workload = workload
        self._fields = {
            "model": workload.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0,
        } | engine.request_fields(secrets.token_urlsafe(32))

    def of_workload(self, key: str) -> Post:
        workload = self._workload
        return self.sized(key, workload.endpoint, workload.input_tokens, workload.output_tokens)

    def sized(self, key: str, endpoint: str, input_tokens: int, output_tokens: int) -> Post:
        text = prompt_text(input_tokens, f"{self._workload.seed}/{key}")
        prompt: dict[str, object] = (
            {"messages": [{"role": "user", "content": text}]}
            if endpoint == "chat"
            else {"prompt": text}
        )
        body = self._fields | prompt | {"max_tokens": output_tokens}
        return Post(_PATHS[endpoint], msgspec.json.encode(body), output_tokens)

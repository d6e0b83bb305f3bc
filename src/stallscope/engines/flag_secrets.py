"""Finds the secrets among a command's flags, whatever the flags are called.

No list has every flag of every engine and wrapper. So a long flag's value counts as a secret
unless its shape, or the end of the flag's name, shows a setting.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence

from stallscope.engines.flags import ENV_ASSIGNMENT
from stallscope.engines.replies import decoded
from stallscope.engines.secret_words import SECRET_NAME, looks_random, secrets_in_url

# Switches, whose next word is no value.
_SWITCH = re.compile(r"--(?:(?:no|enable|disable)[_-]|(?:cache|verbose)-prompt$)")
_NAMES_A_SETTING = re.compile(
    r"""(?ix)(?:^|[-_.])(?:
    adapter|addr|address|algo|algorithm|alias|architecture|attention|backend|bind|class|cls
    |communicator|connector|cpu|device|dir|directory|draft|dtype|endpoint|entrypoint|executor|file
    |folder|format|gpu|host|image|impl|implementation|ip|ipc|kernel|layer|layout|level|list|lora
    |mask|method|middleware|mode|model|module|mount|name|network|op|origin|parser|path|plugin|policy
    |processor|quant|quantization|range|repo|role|runner|runtime|sampler|scaling|schedule|scheduler
    |scheme|size|strategy|task|template|tensor|tokenizer|transport|type|version|volume|workdir
    )s?(?:-[kv])?$"""
)
_NAMES_A_HASH = re.compile(r"(?i)(?:revision|commit)$")
_NUMBER = r"[-+]?[\d.:]{1,15}(?:e-?\d+|[A-Za-z]{1,3})?(?:-\d{1,5})?"
_PLAIN = re.compile(rf"{_NUMBER}(?:[,|/ ]{_NUMBER})*|[-+\w.]{{0,5}}|[a-z]{{1,12}}")
_LOCATION = re.compile(r"[\w.~:@-]*(?:/[\w.:@,-]*)+|[\w.-]+\.(?:gguf|json|ya?ml|py|jinja|toml|sh)")
_MENTIONS_A_SECRET = re.compile(r"(?i)secret|passw|api[_-]?key")
_DIGEST = re.compile(r"@sha256:\w+")
_MIN_SECRET_NUMBER = 100_000
_MAX_DEPTH = 8


def secrets_of_flags(words: Sequence[str], depth: int = 0) -> Iterator[str]:
    flag = ""
    for word in words:
        name, joined, value = word.partition("=")
        if re.match(r"--?[A-Za-z]", word) and " " not in name:
            flag = "" if joined or _SWITCH.match(name) else name
            yield from _of_value(name, value, depth) if joined else ()
        elif SECRET_NAME.search(flag):
            # Such a flag may take several values.
            yield word.strip("'\"")
        else:
            yield from _of_value(flag if flag.startswith("--") else "", word, depth)
            flag = ""


def _of_value(name: str, value: str, depth: int) -> Iterator[str]:
    """`name` is a flag or a JSON key. Without one, only what looks like a secret is one."""
    setting = not name or bool(_NAMES_A_SETTING.search(name))
    if (SECRET_NAME.search(name) and not _SWITCH.match(name)) or depth > _MAX_DEPTH:
        yield value.strip("'\"")
    elif (document := _json(value)) is not None:
        for secret in _of_json(name, document, depth + 1):
            spellings = (json.dumps(secret, ensure_ascii=only)[1:-1] for only in (False, True))
            yield next((spelling for spelling in spellings if spelling in value), value)
    elif ENV_ASSIGNMENT.match(value) and _json(assigned := value.partition("=")[2]) is not None:
        yield from _of_value("", assigned, depth + 1)
    elif setting and len(value.split()) > 1:
        # A command that is handed to a shell as one argument.
        found = secrets_of_flags(_split(value), depth + 1)
        yield from (secret if secret in value else value for secret in found)
    elif "://" in value:
        # A model's URL has long names in it.
        of_model = not name or "model" in name or not value.startswith("http")
        yield from filter(looks_random if of_model else None, secrets_in_url(value))
    elif ENV_ASSIGNMENT.match(value):
        yield from _of_value("", value.partition("=")[2], depth + 1)
    elif not _is_harmless(name, value, setting):
        yield value


def _is_harmless(name: str, value: str, setting: bool) -> bool:
    if _NAMES_A_HASH.search(name) or os.path.exists(value.partition(":")[0]):  # noqa: PTH110
        return True
    if looks_random(_DIGEST.sub("", value)):
        return False
    if _LOCATION.fullmatch(value):
        return True
    return not (name and _MENTIONS_A_SECRET.search(value)) and (
        setting or bool(_PLAIN.fullmatch(value))
    )


def _of_json(name: str, value: object, depth: int) -> Iterator[str]:
    """Everything that is nested under a secret's name is secret."""
    secret = bool(SECRET_NAME.search(name))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _of_json(name if secret else key, item, depth)
    elif isinstance(value, list):
        for item in value:
            yield from _of_json(name, item, depth)
    elif isinstance(value, str):
        yield from _of_value(name, value, depth)
    elif secret and isinstance(value, int) and value >= _MIN_SECRET_NUMBER:
        yield str(value)


def _json(text: str) -> object:
    return decoded(text, object) if text.lstrip().startswith(("{", "[")) else None


def _split(script: str) -> list[str]:
    try:
        return shlex.split(script)
    except ValueError:
        return script.split()

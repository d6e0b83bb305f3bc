"""Finds the secrets of a command and its environment, and redacts them from a text."""

import mmap
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from stallscope.engines.flag_secrets import secrets_of_flags
from stallscope.engines.secret_words import HIDDEN, NAME, SECRET_NAME

# A shorter value would match all over a text, so it counts only after a name such as `api_key`.
SHORTEST_SECRET = 6
_SHORTEST_VARIABLE = 8
_AFTER_SECRET_NAME = re.compile(
    rf"(?i)(?:{NAME}(?: \w+:|\W{{1,4}}\[[^]]*)?|Bearer|Basic|-hft)\W{{1,6}}$"
)
_NAME_WITHIN_CHARS = 300

_WORD = r"[^\s'\"]+"
_IN_TEXT = re.compile(
    rf"://(?P<user>[^\s/'\"]+)@|(?<=[\w/])\?(?P<query>[\w.-]+={_WORD})"
    rf"|\b(?:Bearer|Basic) (?P<bearer>{_WORD})|\b(?P<token>(?:hf_|sk-|ghp_)[\w-]{{16,}})"
    rf"|(?i:{NAME})\\?['\"]?[:=] ?\[?\\?['\"](?P<quoted>[^'\"\\]+)"
)
_ASSIGNMENT = re.compile(r"(?:^|[\s=;])([A-Za-z_]\w*)=('[^']*'|\"[^\"]*\"|[^\s;]*)")
# Settings of engines and their libraries, and of a login. Any other variable may be a secret.
_SETTING = re.compile(
    r"(?:VLLM|SGLANG|GGML|LLAMA|OLLAMA|CUDA|NVIDIA|NCCL|GLOO|HIP|ROCM|OMP|MKL|KMP|TRITON|HF|LD|LC"
    r"|STALLSCOPE|XDG)_|(?:PY)?TORCH|PYTHON|(?:PATH|LANG|TERM|USER|LOGNAME)$"
)
_PLAIN = re.compile(r"[\d.,:-]{0,15}|\w{1,5}")


def secrets_in(command: Sequence[str], environment: Mapping[str, str]) -> set[str]:
    """The values of flags such as `--api-key`, of URLs' passwords, and of unknown variables."""
    found = {
        value
        for name, value in environment.items()
        if SECRET_NAME.search(name)
        or (len(value) >= _SHORTEST_VARIABLE and not _is_setting(name, value))
    }
    for word in command:
        pairs = ((name, value.strip("'\"")) for name, value in _ASSIGNMENT.findall(word))
        found |= {value for name, value in pairs if not _is_setting(name, value)}
    found |= set(secrets_of_flags(command))
    for text in (*command, *environment.values()):
        found |= {match[match.lastgroup or 0] for match in _IN_TEXT.finditer(text)}
    return found - {""}


def known_secrets_in(command: Sequence[str], known: Collection[str]) -> set[str]:
    """The `known` secrets in a command, and those that a shell expanded from variables."""
    values = [*known, *(value for name, value in os.environ.items() if SECRET_NAME.search(name))]
    line = "\0".join(command)
    return {value for value in values if len(value) >= SHORTEST_SECRET and value in line}


def named_secrets(command: Sequence[str]) -> dict[str, str]:
    """Maps each secret to its replacement: `${VARIABLE}`, if one holds it. Lists are split."""
    holders = {value: f"${{{name}}}" for name, value in os.environ.items()}
    whole = secrets_in(command, os.environ)
    parts = {part for secret in whole for part in (secret, *re.split(r"[,&\n]", secret))}
    return {
        part: holders.get(part, HIDDEN) if len(part) >= SHORTEST_SECRET else HIDDEN
        for part in parts - {""}
    }


def find_secret(secret: bytes, text: bytes | mmap.mmap) -> Iterator[int]:
    if len(secret) >= SHORTEST_SECRET:
        yield from (found.start() for found in re.finditer(re.escape(secret), text))
        return
    for found in re.finditer(rb"(?<![\w.])%s(?!\w|[.-]\w)" % re.escape(secret), text):
        before = text[max(found.start() - _NAME_WITHIN_CHARS, 0) : found.start()]
        if _AFTER_SECRET_NAME.search(before.rpartition(b"\n")[2].decode("latin-1")):
            yield found.start()


def hide(text: str, secrets: Mapping[str, str]) -> str:
    """Also redacts what only looks like a secret, such as a key from the server's own files."""
    data = _encoded(text)
    for secret in sorted(filter(text.__contains__, secrets), key=len, reverse=True):
        value = _encoded(secret)
        for at in reversed(list(find_secret(value, data))):
            data = data[:at] + _encoded(secrets[secret]) + data[at + len(value) :]
    return _IN_TEXT.sub(_without_value, data.decode(errors="replace"))


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def _without_value(match: re.Match[str]) -> str:
    value = match[match.lastgroup or 0]
    return match[0] if value.startswith((HIDDEN, "${")) else match[0].replace(value, HIDDEN)


def _is_setting(name: str, value: str) -> bool:
    if SECRET_NAME.search(name):
        return False
    is_path = value.startswith(("/", "./", "~")) and os.path.exists(value)  # noqa: PTH110
    return bool(is_path or _SETTING.match(name) or _PLAIN.fullmatch(value))

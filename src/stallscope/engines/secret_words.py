"""Tells from a value's shape, and from the name before it, whether it may be a secret."""

import re
import zlib

HIDDEN = "[hidden]"

NAME = (
    r"(?:key|api[_-]?keys|token|secret\w{0,40}|password\w{0,40}|passwd|[_-]pass|[_-]pwd?|passphrase"
    r"|credentials?|auth|authorization|cookie|headers?|[_-]dsn|(?<!per[_-])prompt)"
)
SECRET_NAME = re.compile(rf"(?i){NAME}$|^-hft$|^-sys$")

_TOKEN_FORMAT = re.compile(
    r"\b(?:hf_|sk[-_]|gh[pos]_|glpat-|xox.-|nvapi-)[\w-]{8}"
    r"|(?i:[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{16})"
)
_LONG_RUN = re.compile(r"[A-Za-z\d]{12,}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+")
_URL = re.compile(r"^((?:[^/]*://)?[^/]*)([^?#]*)")
_PATH_WORDS = re.compile(
    r"(?:(?:api|openai|anthropic|compat|compatible|completions|deployments?|endpoints?|engines?"
    r"|gateway|inference|internal|metrics|models?|namespaces?|production|projects?|proxy|serverless"
    r"|services?|serving|staging|traces|upstream|v\d{1,2}(?:alpha|beta)?\d?|[a-z]{1,6}\d?|\d{1,5})"
    r"(?:[._-]|$)){0,2}"
)


def looks_random(text: str) -> bool:
    """Whether the text holds a random token. A name such as `Qwen3ForCausalLM` does not."""
    return bool(_TOKEN_FORMAT.search(text)) or any(
        len(run) < 3 * len(_SYLLABLE.findall(run)) or len(re.findall(r"\d+", run)) > 2
        for run in _LONG_RUN.findall(text)
    )


def secrets_in_url(url: str) -> set[str]:
    """Gateways take keys of any shape in a URL's path, so only short or common words are safe."""
    segments = _URL.findall(url.strip())[0][1].split("/")
    return {
        segment
        for before, segment in zip(["", *segments], segments, strict=False)
        if not _PATH_WORDS.fullmatch(segment)
        or SECRET_NAME.search(before)
        or re.search(rf"(?i)^sk[-_]|secret|passw|{NAME}[._-]|[._-]{NAME}", segment)
        or looks_random(segment)
    } - {""}


def redacted_url(url: str) -> str:
    """A short checksum stands for each secret, so that different paths still differ."""
    secrets = secrets_in_url(url)

    def shown(segment: str) -> str:
        checksum = zlib.crc32(segment.encode(errors="replace")) % 2**12
        return f"[hidden-{checksum:03x}]" if segment in secrets else segment

    origin, path = _URL.findall(url.strip())[0]
    return str(origin) + "/".join(map(shown, path.split("/")))

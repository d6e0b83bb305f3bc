"""Decides which API key is sent to a server."""

import os
from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import urlsplit

from stallscope.engines.address import Address, KeySource, parse_address
from stallscope.engines.credentials import SHORTEST_SECRET
from stallscope.engines.secret_words import secrets_in_url
from stallscope.errors import InputError

_OPENAI = "https://api.openai.com"


def server_address(
    url: str,
    api_key: str | None,
    headers: Mapping[str, str] | None,
    ca_file: str | os.PathLike[str] | None,
) -> Address:
    """Without `api_key`, the key comes from the environment."""
    named = api_key or os.getenv("STALLSCOPE_API_KEY")
    address = parse_address(url, named, headers, os.fspath(ca_file) if ca_file else None)
    return address if address.api_key else _with_openai_key(address)


def _with_openai_key(address: Address) -> Address:
    """OPENAI_API_KEY is set for other programs, so it is sent only where they would send it."""
    if not (key := os.getenv("OPENAI_API_KEY", "").strip()):
        return address
    if address.origin != _origin(os.getenv("OPENAI_BASE_URL", "").strip() or _OPENAI):
        return replace(address, key_source=KeySource.WITHHELD)
    checked = parse_address(address.origin, key).api_key
    return replace(address, api_key=checked, key_source=KeySource.OPENAI)


def _origin(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        return parse_address(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}").origin
    except (ValueError, InputError):
        return None


def secrets_of(address: Address) -> set[str]:
    words = " ".join(address.extra_headers.values()).split()
    long_words = {word for word in words if len(word) >= SHORTEST_SECRET}
    return {address.api_key or "", *long_words, *secrets_in_url(address.full_url)} - {""}

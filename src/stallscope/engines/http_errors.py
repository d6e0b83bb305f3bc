"""Turns a failed connection or an HTTP error into a sentence that names the cause."""

import socket
import ssl

import msgspec

from stallscope.engines.address import Address, KeySource
from stallscope.engines.api_keys import secrets_of
from stallscope.engines.credentials import hide, named_secrets
from stallscope.engines.echoes import only_common_words, without_echo
from stallscope.engines.replies import decoded
from stallscope.engines.secret_words import HIDDEN

_MAX_QUOTE = 300
# Enough for a secret that begins in the part that is quoted.
_SEARCHED_CHARACTERS = 2000


class _Detail(msgspec.Struct):
    message: str = ""


class _ErrorBody(msgspec.Struct):
    error: _Detail | str = ""
    message: str = ""
    detail: object = ""


def explain_connection(address: Address, error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError):
        reason = "connection refused; is the server running, and on this port?"
    elif isinstance(error, socket.gaierror):
        reason = f"the host name {address.host} does not resolve"
    elif isinstance(error, ssl.SSLCertVerificationError):
        reason = f"its certificate is not trusted ({error.verify_message}); see --ca-file"
    elif isinstance(error, ssl.SSLError):
        reason = "the TLS handshake failed; does it speak plain http://?"
    elif isinstance(error, TimeoutError):
        reason = "it did not answer in time"
    else:
        reason = error.strerror or str(error)
    return f"cannot reach {address.url}: {reason}"


def explain_status(address: Address, status: int, body: bytes, request: bytes = b"") -> str:
    said = quote_error(address, body, request)
    message = f"HTTP {status}: {said}" if said else f"HTTP {status}"
    if status in (401, 403):
        return _explain_key(address, message)
    if 300 <= status < 400:
        return f"the server redirects (HTTP {status}); give the final URL"
    return f"the server answered {message}"


def quote_error(address: Address, body: bytes, request: bytes | None = b"") -> str:
    """The message in an error body, shortened, and without secrets or the words of `request`.

    If `request` is None, the message may also quote the output, so only common words are kept.
    """
    text = body.decode(errors="replace")
    if parsed := decoded(text, _ErrorBody):
        error = parsed.error if isinstance(parsed.error, str) else parsed.error.message
        text = error or parsed.message or str(parsed.detail) or text
    secrets = named_secrets(()) | dict.fromkeys(secrets_of(address), HIDDEN)
    text = hide(text[:_SEARCHED_CHARACTERS], secrets)
    text = " ".join(text.split())[:_MAX_QUOTE]
    return only_common_words(text) if request is None else without_echo(text, request)


def _explain_key(address: Address, message: str) -> str:
    problem = "rejected the API key" if "Authorization" in address.headers else "wants an API key"
    note = {
        KeySource.NAMED: "",
        KeySource.OPENAI: "the key was that of OPENAI_API_KEY; ",
        KeySource.WITHHELD: "OPENAI_API_KEY was not sent, since it goes only to the scheme, host "
        "and port of OPENAI_BASE_URL, or else to OpenAI; ",
    }[address.key_source]
    return (
        f"the server {problem} ({message}); {note}put its key in STALLSCOPE_API_KEY, or name the "
        "variable that holds it with --api-key-env"
    )

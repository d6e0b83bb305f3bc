"""Sends spans to the OTLP/HTTP receiver that the user named, and to nothing else."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec

from stallscope.engines.address import Address, Reply, parse_address
from stallscope.errors import InputError, ServerError
from stallscope.exports.spans import Batch

_PATH = "/v1/traces"
_TIMEOUT_S = 10
_HINTS = {
    401: "give its key with --header",
    403: "give its key with --header",
    404: "its port for OTLP over HTTP is usually 4318",
    415: "it must take OTLP's JSON encoding; an OpenTelemetry Collector in between does",
}


class _PartialSuccess(msgspec.Struct, rename="camel"):
    rejected_spans: int = 0


class _ExportResponse(msgspec.Struct, rename="camel"):
    partial_success: _PartialSuccess | None = None


def parse_endpoint(url: str, headers: Mapping[str, str] | None, ca_file: str | None) -> Address:
    if "@" in url or "?" in url:
        raise InputError("--endpoint must have no user name, password or query; use --header")
    try:
        return parse_address(url.strip().rstrip("/").removesuffix(_PATH), None, headers, ca_file)
    except InputError as error:
        raise InputError(f"--endpoint: {error}") from error


def send(batches: Iterable[Batch], address: Address) -> int:
    """Returns how many spans were taken."""
    sent = 0
    for batch in batches:
        try:
            problem = _refusal(address.post(_PATH, _TIMEOUT_S, batch.body), batch)
        except OSError as error:
            problem = f"cannot be reached over HTTP ({error.strerror or error})"
        if problem:
            before = f". It had taken {sent:,} spans before" * bool(sent)
            raise ServerError(f"the receiver at {address.authority} {problem}{before}")
        sent += batch.spans
    return sent


def _refusal(reply: Reply, batch: Batch) -> str | None:
    if not 200 <= reply.status < 300:
        redirected = "no redirect is followed" if 300 <= reply.status < 400 else ""
        hint = _HINTS.get(reply.status, redirected)
        return f"answered with status {reply.status}" + f"; {hint}" * bool(hint)
    # Some receivers answer with nothing, or with plain text.
    with suppress(ValueError, RecursionError):
        partial = msgspec.json.decode(
            reply.body, type=_ExportResponse, strict=False
        ).partial_success
        if partial and partial.rejected_spans:
            return f"rejected {partial.rejected_spans:,} of {batch.spans:,} spans; see its log"
    return None

"""Asks Prometheus's HTTP API, one query at a time and in pieces that it accepts."""

import base64
import os
import re
import time
from collections.abc import Iterator, Mapping
from urllib.parse import urlencode

import msgspec

from stallscope.engines.address import Address, Reply, parse_address
from stallscope.engines.http_errors import explain_connection, explain_status, quote_error
from stallscope.errors import InputError, ServerError
from stallscope.monitoring.samples import Answer, Samples, decode_answer, joined

TOKEN_VARIABLE = "STALLSCOPE_PROMETHEUS_TOKEN"

# People paste the address of the web page, or of one query.
_PAGE = re.compile(r"(/api/v1(/\w+)?|/graph|/query|/vmui)?/*([?#].*)?$", re.DOTALL)
# Prometheus refuses over 11,000 points of a series.
_MOST_POINTS, _LEAST_POINTS = 10_000, 4
_SAMPLES_AT_ONCE = 200_000
_QUERY_TIMEOUT_S, _REPLY_TIMEOUT_S = 60, 75
# After each query the server is left alone for this share of the time that it took.
_REST = 0.25
_BUSY, _WAITS_S = (429, 502, 503), (1, 2, 4, 8)
_MAY_BE_TOO_LARGE = (400, 413, 422, 500, 504)
_MOST_WARNINGS = 3


class _TooLargeError(ServerError):
    """The query failed in a way that a shorter range may avoid."""


class _Names(msgspec.Struct):
    data: list[str] | None


def prometheus_address(
    url: str,
    token: str | None,
    user: str | None,
    headers: Mapping[str, str] | None,
    ca_file: str | os.PathLike[str] | None,
) -> Address:
    """The engine's API key is never taken from the environment for it."""
    token, headers = token or os.getenv(TOKEN_VARIABLE), dict(headers or {})
    if "@" in (url := _PAGE.sub("", url.strip(), count=1)).partition("://")[2].partition("/")[0]:
        raise InputError(f"give the URL without a password; use --user and {TOKEN_VARIABLE}")
    if user is not None:
        if not token:
            raise InputError(f"--user needs its password in {TOKEN_VARIABLE}")
        basic = base64.b64encode(os.fsencode(f"{user}:{token}")).decode()
        token, headers = None, {"Authorization": f"Basic {basic}"} | headers
    return parse_address(url, token, headers, os.fspath(ca_file) if ca_file else None)


class Client:
    """`warnings` are the server's own, such as Thanos's of a partial answer."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self.warnings: list[str] = []
        self._rested_s = 0.0

    def names(self, selector: str, start_s: float, end_s: float) -> list[str]:
        asked = {"match[]": selector, "start": int(start_s), "end": int(end_s) + 1}
        body = self._ask("label/__name__/values", asked)
        try:
            return msgspec.json.decode(body, type=_Names).data or []
        except (ValueError, RecursionError) as error:
            raise self._not_prometheus() from error

    def raw(self, selector: str, name: str, length_s: int, end_s: float) -> list[Samples]:
        """The samples as they were scraped."""
        asked = {"query": f"{selector}[{length_s}s]", "time": end_s}
        return list(self._series(self._ask("query", asked), name))

    def series(
        self, query: str, name: str, span_s: tuple[float, float], step_s: int, expected: int = 1
    ) -> list[Samples]:
        """At each multiple of the step. About `expected` series exist at a time."""
        step, last = int(span_s[0] // step_s), int(-(-span_s[1] // step_s))
        most, count, pieces = _MOST_POINTS, float(expected), list[Samples]()
        while step <= last:
            points = min(max(int(_SAMPLES_AT_ONCE / count), _LEAST_POINTS), most, last - step + 1)
            asked = {"query": query, "step": step_s}
            asked |= {"start": step * step_s, "end": (step + points - 1) * step_s}
            try:
                found = list(self._series(self._ask("query_range", asked), name))
            except _TooLargeError:
                if points <= _LEAST_POINTS:
                    raise
                most = max(points // 4, _LEAST_POINTS)
                continue
            pieces += found
            count = max(sum(len(one.values) for one in found) / points, expected)
            step += points
        return joined(pieces)

    def _series(self, body: bytes, name: str) -> Iterator[Samples]:
        try:
            answer = decode_answer(body)
            yield from answer.series(dict.fromkeys(answer.names(), name))
        except ValueError as error:
            raise self._not_prometheus() from error
        if answer.data is None:
            raise self._not_prometheus()
        self._note_warnings(answer)

    def _note_warnings(self, answer: Answer) -> None:
        for text in answer.warnings[:_MOST_WARNINGS]:
            said = f"Prometheus warned: {quote_error(self._address, text.encode())}"
            if said not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
                self.warnings.append(said)

    def _ask(self, path: str, parameters: Mapping[str, object]) -> bytes:
        route = f"/api/v1/{path}?{urlencode({**parameters, 'timeout': _QUERY_TIMEOUT_S})}"
        reply = self._get(route)
        for wait_s in _WAITS_S:
            if reply.status not in _BUSY or b'"timeout"' in reply.body:
                break
            time.sleep(wait_s)
            reply = self._get(route)
        if reply.status == 200:
            return reply.body
        if reply.status == 404:
            raise self._not_prometheus()
        if reply.status in (401, 403):
            raise ServerError(
                f"{self._address.url} refused the query (HTTP {reply.status}: "
                f"{quote_error(self._address, reply.body)}); put a token in {TOKEN_VARIABLE}, "
                "with --user if it is a password, and name a tenant with --header"
            )
        too_large = reply.status in _MAY_BE_TOO_LARGE or b'"timeout"' in reply.body
        kind = _TooLargeError if too_large else ServerError
        raise kind(explain_status(self._address, reply.status, reply.body))

    def _get(self, route: str) -> Reply:
        time.sleep(max(self._rested_s - time.monotonic(), 0))
        began_s = time.monotonic()
        try:
            reply = self._address.get(route, _REPLY_TIMEOUT_S)
        except OSError as error:
            too_large = isinstance(error, TimeoutError) or "over the limit" in str(error)
            kind = _TooLargeError if too_large else ServerError
            raise kind(explain_connection(self._address, error)) from error
        self._rested_s = time.monotonic() + _REST * (time.monotonic() - began_s)
        return reply

    def _not_prometheus(self) -> ServerError:
        return ServerError(
            f"{self._address.url} does not answer as Prometheus's API does; give the URL of "
            "Prometheus and not of the engine or Grafana, with /prometheus for Mimir, or "
            "/select/TENANT/prometheus for a VictoriaMetrics cluster"
        )

"""Identifies a server's engine, models and settings before any load is sent."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import msgspec

from stallscope.engines.address import Address, Reply
from stallscope.engines.catalogue import recognise
from stallscope.engines.engine import Engine, Fetch
from stallscope.engines.http_errors import explain_connection, explain_status
from stallscope.engines.prometheus import SignalReader, engines_in
from stallscope.engines.replies import listed_models
from stallscope.errors import ServerError
from stallscope.run.manifest import Server

_TIMEOUT_S = 20.0
_MAX_MODELS = 100
_MAX_NAME = 1000


class _Model(msgspec.Struct):
    id: str
    owned_by: str | None = None
    parent: object = None


@dataclass(frozen=True)
class Discovery:
    engine: Engine
    server: Server
    model: str
    # Remembers the pages that it has fetched.
    fetch: Fetch

    def ignored_fields(self) -> tuple[str, ...]:
        """Request fields that this release is too old for. A source build may call itself 0.1."""
        numbers = re.match(r"(\d{1,4})\.(\d{1,4})\.\d", self.server.version or "")
        release = tuple(map(int, numbers.groups())) if numbers else None
        since = self.engine.fields_since
        return tuple(field for field in since if release and (0, 1) < release < since[field])

    def base_model(self) -> str | None:
        """Of an adapter, if the server lists both."""
        listed = listed_models(self.fetch("/v1/models"), _Model)
        parents = [one.parent for one in listed if one.id == self.model]
        return next((one.id for one in listed if one.id in parents and one.id != self.model), None)

    def count_engines(self) -> int:
        """The data-parallel engines that a header can choose among, or 0 for a single engine."""
        if not self.engine.rank_header:
            return 0
        labels = engines_in(SignalReader(self.engine.metrics).totals(self.fetch("/metrics") or b""))
        are_ranks = labels == [str(rank) for rank in range(len(labels))]
        return len(labels) if are_ranks and len(labels) > 1 else 0


def discover(
    address: Address, model: str | None, timeout_s: float, metrics: Address | None = None
) -> Discovery:
    """`metrics` is the engine's own address, if `address` is that of a proxy."""
    timeout_s = min(timeout_s, _TIMEOUT_S)
    try:
        listing = address.get("/v1/models", timeout_s)
    except OSError as error:
        raise ServerError(explain_connection(address, error)) from error
    if listing.status in (401, 503) or 300 <= listing.status < 400:
        raise ServerError(explain_status(address, listing.status, listing.body))
    models = _listed_models(listing)
    if not models and model is None:
        raise ServerError(
            f"{address.url}/v1/models lists no model (HTTP {listing.status}); check that the URL "
            "is that of an OpenAI-style server, or name the model with --model"
        )

    # A gateway may list models under its own names.
    own_listing = _listing_behind(metrics, timeout_s) if metrics else None
    listing = own_listing or listing

    @cache
    def fetch(path: str) -> bytes | None:
        for source in filter(None, (metrics, address)):
            with suppress(OSError):
                reply = listing if path == "/v1/models" else source.get(path, timeout_s)
                if reply.status == 200:
                    return reply.body
        return None

    # The page is asked for only if needed: a busy server may take a whole prefill to answer.
    owners = {listed.owned_by for listed in _listed_models(listing)}
    engine = recognise(owners, b"")
    if engine.owner is None:
        engine = recognise(owners, fetch("/metrics") or b"")
    server = Server(
        address.url,
        engine.name,
        models=tuple(listed.id for listed in models),
        metrics_url=metrics.url if metrics else None,
    )
    return Discovery(engine, engine.describe(server, fetch), model or models[0].id, fetch)


def is_warming_up(address: Address, listing: Reply) -> bool:
    """The engine's warm-up requests, and the GC pause after them, would count against the load."""
    path = recognise({listed.owned_by for listed in _listed_models(listing)}, b"").ready_path
    with suppress(OSError):
        return path is not None and address.get(path, _TIMEOUT_S).status == 503
    return False


def _listing_behind(metrics: Address, timeout_s: float) -> Reply | None:
    try:
        listing = metrics.get("/v1/models", timeout_s)
    except OSError as error:
        raise ServerError(f"--metrics: {explain_connection(metrics, error)}") from error
    return listing if _listed_models(listing) else None


def _listed_models(listing: Reply) -> list[_Model]:
    models = listed_models(listing.body, _Model)
    return [model for model in models[:_MAX_MODELS] if len(model.id) <= _MAX_NAME]

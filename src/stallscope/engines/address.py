"""A server's address, and single requests to it. No redirect or proxy is ever followed."""

import http.client
import re
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from urllib.parse import urlsplit

from stallscope.engines.secret_words import redacted_url
from stallscope.errors import InputError, errors_at

MAX_BODY_BYTES = 16 * 2**20

# People paste the base URL of an OpenAI client, or a whole endpoint.
_API_SUFFIX = re.compile(r"(/v1(/chat/completions|/completions|/models)?)?/*$")
_VISIBLE_ASCII = re.compile(r"[!-~]*")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[ -~\t]*")
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
_FRAMING_HEADERS = ("Connection", "Content-Length", "Transfer-Encoding")


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes


class KeySource(Enum):
    # The user gave the key for this server, or there is none.
    NAMED = auto()
    # It is OPENAI_API_KEY, which belongs to one origin.
    OPENAI = auto()
    # OPENAI_API_KEY is set, but belongs to another origin.
    WITHHELD = auto()


@dataclass(frozen=True)
class Address:
    secure: bool
    host: str
    port: int
    prefix: str = field(default="", repr=False)
    api_key: str | None = field(default=None, repr=False)
    # Names are in title case. The values may be secrets.
    extra_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_file: str | None = None
    key_source: KeySource = KeySource.NAMED
    # For single requests: the one of the host's addresses to connect to.
    ip: str = ""

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.authority}"

    @property
    def full_url(self) -> str:
        """Its path may hold a key, so it is never stored or shown."""
        return self.origin + self.prefix

    @property
    def url(self) -> str:
        return redacted_url(self.full_url)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"Host": self.authority, "User-Agent": "stallscope"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        return {**headers, **self.extra_headers}

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        return ssl.create_default_context(cafile=self.ca_file) if self.secure else None

    def get(self, path: str, timeout_s: float) -> Reply:
        return self._ask("GET", path, timeout_s)

    def post(self, path: str, timeout_s: float, json: bytes | None = None) -> Reply:
        return self._ask("POST", path, timeout_s, json)

    def _ask(self, method: str, path: str, timeout_s: float, json: bytes | None = None) -> Reply:
        """Raises OSError, also for a reply that is not HTTP, too long or too slow."""
        deadline = time.monotonic() + timeout_s
        connection = (
            http.client.HTTPSConnection(self.host, self.port, timeout=timeout_s, context=self.tls)
            if self.secure
            else http.client.HTTPConnection(self.host, self.port, timeout=timeout_s)
        )
        # An idle connection would hold one of the few HTTP threads that some servers have.
        headers = self.headers | {"Connection": "close", "Accept-Encoding": "identity"}
        headers |= {"Content-Type": "application/json"} if json else {}
        try:
            with closing(connection):
                if self.ip:
                    connection.sock = socket.create_connection((self.ip, self.port), timeout_s)
                    if self.tls:
                        connection.sock = self.tls.wrap_socket(
                            connection.sock, server_hostname=self.host
                        )
                connection.request(method, self.prefix + path, json, headers)
                with connection.getresponse() as response:
                    return Reply(response.status, _read_body(response, deadline))
        except http.client.RemoteDisconnected:
            raise
        except http.client.HTTPException as error:
            raise OSError("the reply is not valid HTTP") from error


# The address of processes that are only watched, and never contacted.
NOWHERE = Address(False, "", 0)


def _read_body(response: http.client.HTTPResponse, deadline: float) -> bytes:
    body = bytearray()
    while piece := response.read1(2**16):
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise OSError(f"the reply is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
        if time.monotonic() > deadline:
            raise TimeoutError("timed out")
    return bytes(body)


def parse_address(
    url: str,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: str | None = None,
) -> Address:
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError as error:
        raise InputError("the URL has a bad host or port; write http://HOST:PORT") from error
    if parts.username is not None or parts.query:
        raise InputError(
            "the URL must have no user name, password or query; put a key in STALLSCOPE_API_KEY"
        )
    if parts.scheme not in ("http", "https"):
        raise InputError(f"the URL must start with http:// or https://, not {parts.scheme}://")
    if not host or not _VISIBLE_ASCII.fullmatch(host + parts.path):
        raise InputError(f"{redacted_url(url)!r} is not a URL; write http://HOST:PORT")
    api_key = (api_key or "").strip()
    if not _VISIBLE_ASCII.fullmatch(api_key):
        raise InputError("the API key holds a space or a character that a header cannot carry")
    secure = parts.scheme == "https"
    return Address(
        secure,
        host,
        (443 if secure else 80) if port is None else port,
        _API_SUFFIX.sub("", parts.path, count=1),
        api_key or None,
        dict(_checked_header(name, value) for name, value in (headers or {}).items()),
        _checked_ca_file(ca_file, secure) if ca_file else None,
    )


def parse_metrics_address(url: str, front: Address, option: str | None = "--metrics") -> Address:
    """The engine behind the proxy at `front`. Secrets go to no other host, nor unencrypted."""
    with errors_at(option) if option else nullcontext():
        engine = parse_address(url.strip().rstrip("/").removesuffix("/metrics"))
    engine = replace(engine, ca_file=front.ca_file)
    exposed = front.secure and not engine.secure and not _LOOPBACK.fullmatch(engine.host)
    if engine.host != front.host or exposed:
        return engine
    shared = front.key_source is KeySource.NAMED or engine.origin == front.origin
    key = front.api_key if shared else None
    return replace(engine, api_key=key, extra_headers=front.extra_headers)


def _checked_header(name: str, value: str) -> tuple[str, str]:
    name, value = name.strip().title(), value.strip()
    if not _HEADER_NAME.fullmatch(name):
        raise InputError("a header's name must be one word, as in --header 'X-Team: search'")
    if not _HEADER_VALUE.fullmatch(value):
        raise InputError(f"the header {name} holds a line break or a character outside ASCII")
    if name in _FRAMING_HEADERS:
        raise InputError(f"the header {name} is set by stallscope; see --no-keep-alive")
    return name, value


def _checked_ca_file(file: str, secure: bool) -> str:
    if not secure:
        raise InputError("--ca-file needs a URL that starts with https://")
    try:
        ssl.create_default_context(cafile=file)
    except ssl.SSLError as error:
        raise InputError(f"--ca-file {file} holds no certificate in PEM form") from error
    except OSError as error:
        raise InputError(f"cannot read --ca-file {file}: {error.strerror}") from error
    return file

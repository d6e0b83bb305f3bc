"""Recognises the error pages and pointers that a failed download leaves in place of a dataset."""

import re

from stallscope.engines.replies import decoded
from stallscope.load.datasets import columns

_DECLARED = re.compile(r"(?is)(?:<!--.*?-->\s*)?<(?:!doctype\s+html|\?xml\s)")
_MARKUP = re.compile(
    r"(?i)<(?:!--|(?:html|head|body|title|meta|script|style|center|h1|div|pre|a|error)[\s>])"
)
_POINTER = re.compile(r"version https://\S*(?:git-lfs|hawser)|[./]*(?:git/)?annex/objects/")
_REPLY = re.compile(r"HTTP/[\d.]+ \d{3}\b")
_REFUSAL = re.compile(
    r"(?i)(?:(?:http )?(?:error)?(?: code)?[: ]*[345]\d\d\b[-:. ]*)?(?:"
    r"(?:(?:page|file|entry|repository|revision|resource) )?not found|forbidden|unauthori[sz]ed"
    r"|access denied|bad (?:request|gateway|credentials)|internal server error|too many requests"
    r"|service (?:temporarily )?unavailable|gateway time-?out|no healthy upstream"
    r"|invalid (?:username or password|credentials.*)|missing authentication token"
    r"|(?:api )?rate limit exceeded.*|upstream connect error.*|access to \S+ \S+ is restricted.*"
    r"|(?:found|moved permanently|temporary redirect)(?:\. redirecting to .*)?"
    r")\.?|error code: \d+"
)
_ERROR_KEYS = frozenset({"error", "errors", "detail", "error_message", "errormessage"})
_STATUS_KEYS = frozenset({"status", "status_code", "statuscode", "code", "documentation_url"})
_REQUEST_KEYS = columns.KNOWN.difference({"message", "text"}, columns.TIME)


def failed_download(head: str) -> str | None:
    """What a file that starts with `head` is, if it is no dataset."""
    text = head.strip()
    # A prompt may begin with a tag too, but then it goes on with a question.
    is_page = _MARKUP.match(text) and (text.endswith(">") or "</head>" in text.lower())
    if is_page or _DECLARED.match(text):
        return "an HTML or XML page"
    if _POINTER.match(text):
        return "a Git LFS or git-annex pointer"
    if _REPLY.match(text):
        return "an HTTP reply with its headers"
    return "a server's error message" if _REFUSAL.fullmatch(text) or _is_json_error(text) else None


def _is_json_error(text: str) -> bool:
    found = decoded(text, object)
    found = found[0] if isinstance(found, list) and len(found) == 1 else found
    if not isinstance(found, dict):
        return False
    cells = {columns.plain_name(name): value for name, value in found.items() if value}
    if cells.keys() & {*_REQUEST_KEYS, "data", "rows", "requests"}:
        return False
    return bool(cells.keys() & _ERROR_KEYS) or (
        "message" in cells
        and bool(cells.keys() & _STATUS_KEYS or _REFUSAL.fullmatch(str(cells["message"])))
    )

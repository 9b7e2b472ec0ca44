"""Requests to a pool or a server, with the standard library alone."""

import contextlib
import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from typing import IO, Any

from openenvvm.errors import BY_CODE, PoolError, UnreachableError


class Response:
    """A body that is read as it comes. One that breaks off raises `UnreachableError`."""

    def __init__(self, raw: http.client.HTTPResponse, label: str) -> None:
        self.headers, self._raw, self._label = raw.headers, raw, label

    def read(self, size: int = -1) -> bytes:
        try:
            return self._raw.read(None if size < 0 else size)
        except (OSError, http.client.HTTPException) as error:
            raise UnreachableError(f"{self._label}: the reply broke off: {error!r}") from error


@contextlib.contextmanager
def send(
    method: str,
    url: str,
    data: bytes | IO[bytes] | None,
    headers: Mapping[str, str],
    token: str | None,
    timeout_s: float | None,
) -> Iterator[Response]:
    sent = urllib.request.Request(url, data, dict(headers), method=method)
    if token:
        sent.add_unredirected_header("Authorization", f"Bearer {token}")
    is_local = urllib.parse.urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
    try:
        raw = opener.open(sent, timeout=timeout_s)
    except urllib.error.HTTPError as error:
        with error:
            raise refusal(error.code, error.read()) from None
    except (OSError, http.client.HTTPException) as error:
        raise UnreachableError(f"{method} {url}: {error}") from error
    with raw:
        yield Response(raw, f"{method} {url}")


def request(method: str, url: str, body: Any = None, token: str | None = None, timeout_s: float | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with send(method, url, data, {"Content-Type": "application/json"}, token, timeout_s) as response:
        text = response.read()
    try:
        return json.loads(text)
    except ValueError:
        return None


def refusal(status: int, text: bytes) -> PoolError:
    try:
        answer = json.loads(text)
        code, message = str(answer["code"]), str(answer["detail"])
    except (ValueError, KeyError, TypeError):
        code, message = "", f"status {status}: {text[:300].decode(errors='replace')}"
    return BY_CODE.get(code, PoolError)(message, status, code)

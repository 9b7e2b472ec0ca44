"""Requests to a pool or a server, with the standard library alone."""

import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from openenvvm.errors import BY_CODE, PoolError, UnreachableError


def request(method: str, url: str, body: Any = None, token: str | None = None, timeout_s: float | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    sent = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
    if token:
        sent.add_unredirected_header("Authorization", f"Bearer {token}")
    is_local = urllib.parse.urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
    try:
        with opener.open(sent, timeout=timeout_s) as response:
            text = response.read()
    except urllib.error.HTTPError as error:
        with error:
            raise refusal(error.code, error.read()) from None
    except (OSError, http.client.HTTPException) as error:
        raise UnreachableError(f"{method} {url}: {error}") from error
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

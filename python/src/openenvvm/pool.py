"""Pools, sessions and checkpoints. Each call that waits has an async twin, whose name starts with `a`."""

from __future__ import annotations

import contextlib
import os
import threading
import urllib.parse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from openenvvm import _http
from openenvvm._binary import package_for
from openenvvm._server import Server
from openenvvm._threads import in_thread
from openenvvm.errors import NotFoundError, UnreachableError


class Pool:
    """Connects to the pool at a URL, or starts one for a package, a Docker image or any other source.

    A pool starts when it is entered or first used. `args` go to `openenvvm pool`,
    and `convert_args` to `openenvvm convert`. `timeout_s` bounds the start, and each request.
    """

    def __init__(
        self,
        target: str | os.PathLike[str],
        *,
        size: int = 8,
        max_sessions: int | None = None,
        env_vars: Mapping[str, object] | None = None,
        token: str | None = None,
        args: Sequence[str] = (),
        convert_args: Sequence[str] = (),
        sudo: bool | None = None,
        timeout_s: float | None = 600.0,
    ) -> None:
        self._target = os.fspath(target)
        self._args = ["--size", str(size), "--port", "0", "--drain-timeout", "0", *args]
        if max_sessions is not None:
            self._args[:2] = ["--size", str(min(size, max_sessions)), "--max", str(max_sessions)]
        self._env_vars, self._convert_args, self._sudo, self._timeout_s = env_vars or {}, convert_args, sudo, timeout_s
        self._token = token or os.environ.get("OPENENVVM_TOKEN")
        self._lock = threading.Lock()
        self._server: Server | None = None
        self._base = ""
        self._closed = False

        address = urllib.parse.urlsplit(self._target)
        if address.scheme in ("http", "https") and not address.fragment and not address.path.endswith(".git"):
            self._token = urllib.parse.unquote(address.password or "") or self._token
            self._base = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl().rstrip("/")

    @property
    def url(self) -> str:
        """The URL that gives each OpenEnv client a fresh VM."""
        return self._with_token(self._start())

    def _start(self) -> str:
        with self._lock:
            if self._closed:
                raise UnreachableError("the pool has been closed")
            if not self._base:
                package = package_for(self._target, self._convert_args)
                arguments = ["pool", package, *self._args]
                self._server = Server(arguments, self._env_vars, self._sudo, self._timeout_s, self._token)
                self._base = self._server.url
            return self._base

    def _with_token(self, url: str) -> str:
        """Put the token where a client that takes only a URL will send it."""
        return url.replace("://", f"://x:{urllib.parse.quote(self._token, safe='')}@", 1) if self._token else url

    def _request(self, method: str, *path: str, body: Any = None) -> Any:
        url = "/".join([self._start(), "_vm", *(urllib.parse.quote(part, safe="") for part in path)])
        return _http.request(method, url, body, self._token, self._timeout_s)

    def _session(self, described: Mapping[str, Any]) -> Session:
        return Session(described["id"], self._with_token(f"{self._start()}/_vm/s/{described['id']}"), self)

    def status(self) -> dict[str, Any]:
        return dict(self._request("GET", "status"))

    def session(self, checkpoint: Checkpoint | str | None = None, *, reseed: bool = True) -> Session:
        """Take a fresh VM, or one that carries on from a checkpoint."""
        saved = checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint
        body = {} if saved is None else {"checkpoint": saved, "reseed": reseed}
        return self._session(self._request("POST", "sessions", body=body))

    def checkpoints(self) -> list[Checkpoint]:
        return [Checkpoint._of(saved, self) for saved in self._request("GET", "checkpoints")["checkpoints"]]

    def close(self) -> None:
        """Stop the pool and its sessions, if this object started it."""
        with self._lock:
            if self._server is not None:
                self._closed = True
                self._server.stop()

    async def astatus(self) -> dict[str, Any]:
        return await in_thread(self.status)

    async def asession(self, checkpoint: Checkpoint | str | None = None, *, reseed: bool = True) -> Session:
        return await in_thread(lambda: self.session(checkpoint, reseed=reseed), Session.close)

    async def acheckpoints(self) -> list[Checkpoint]:
        return await in_thread(self.checkpoints)

    async def aclose(self) -> None:
        await in_thread(self.close)

    def __enter__(self) -> Pool:
        self.status()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Pool:
        return await in_thread(self.__enter__, Pool.close)

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


@dataclass(frozen=True)
class Session:
    """One episode's VM. Give `url` to any OpenEnv client; the VM outlasts the client, until `close`."""

    id: str
    url: str = field(repr=False)  # it may hold the token
    pool: Pool = field(repr=False)

    def fork(self, count: int = 1, *, reseed: bool = True) -> list[Session]:
        """Copy the episode as it is now into `count` sessions."""
        forked = self.pool._request("POST", "sessions", self.id, "fork", body={"count": count, "reseed": reseed})
        return [self.pool._session(child) for child in forked["sessions"]]

    def checkpoint(self, label: str = "") -> Checkpoint:
        """Save the episode as it is now, for `Pool.session` to start from. `label` names it in listings."""
        body = {"label": label} if label else None
        return Checkpoint._of(self.pool._request("POST", "sessions", self.id, "checkpoints", body=body), self.pool)

    def close(self) -> None:
        if not self.pool._closed:
            with contextlib.suppress(NotFoundError):
                self.pool._request("DELETE", "sessions", self.id)

    async def afork(self, count: int = 1, *, reseed: bool = True) -> list[Session]:
        return await in_thread(lambda: self.fork(count, reseed=reseed), close_all)

    async def acheckpoint(self, label: str = "") -> Checkpoint:
        return await in_thread(lambda: self.checkpoint(label), Checkpoint.delete)

    async def aclose(self) -> None:
        await in_thread(self.close)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Session:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def close_all(sessions: list[Session]) -> None:
    for session in sessions:
        session.close()


@dataclass(frozen=True)
class Checkpoint:
    """An episode on the pool's disk. `unfit` says why it cannot be started, if it cannot."""

    id: str
    bytes: int = field(compare=False)
    unfit: str | None = field(compare=False)
    pool: Pool = field(repr=False, compare=False)
    label: str = field(default="", compare=False)

    @classmethod
    def _of(cls, described: Mapping[str, Any], pool: Pool) -> Checkpoint:
        return cls(described["id"], described["bytes"], described.get("unfit"), pool, described.get("label", ""))

    def delete(self) -> None:
        with contextlib.suppress(NotFoundError):
            self.pool._request("DELETE", "checkpoints", self.id)

    async def adelete(self) -> None:
        await in_thread(self.delete)

"""Pools, and their packages and checkpoints. Each call that waits has an async twin, whose name starts with `a`."""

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
from openenvvm.session import Session


class Pool:
    """Connects to the pool at a URL, or starts one for a package, a folder of them, or any source of convert.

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

    def _url(self, *path: str) -> str:
        return "/".join([self._start(), "_vm", *(urllib.parse.quote(part, safe="") for part in path)])

    def _request(self, method: str, *path: str, body: Any = None) -> Any:
        return _http.request(method, self._url(*path), body, self._token, self._timeout_s)

    def _session(self, described: Mapping[str, Any]) -> Session:
        url = self._with_token(self._url("s", described["id"]))
        return Session(described["id"], url, self, described.get("package", ""), described.get("healthcheck"))

    def _checkpoint(self, described: Mapping[str, Any]) -> Checkpoint:
        return Checkpoint._of(described, self)

    def status(self) -> dict[str, Any]:
        return dict(self._request("GET", "status"))

    def session(
        self,
        checkpoint: Checkpoint | str | None = None,
        *,
        reseed: bool = True,
        package: Package | str | None = None,
        memory_mb: int | None = None,
        vcpus: int | None = None,
        disk_mb: int | None = None,
        env: Mapping[str, str] | None = None,
        egress: str | None = None,
    ) -> Session:
        """Take a fresh VM, or one that carries on from a checkpoint."""
        saved = checkpoint.id if isinstance(checkpoint, Checkpoint) else checkpoint
        name = package.name if isinstance(package, Package) else package
        size = {"memory_mb": memory_mb, "vcpus": vcpus, "disk_mb": disk_mb}
        asked = {"package": name, **size, "env": env and dict(env), "egress": egress}
        body: dict[str, Any] = {key: value for key, value in asked.items() if value is not None}
        if saved is not None:
            body.update(checkpoint=saved, reseed=reseed)
        return self._session(self._request("POST", "sessions", body=body))

    def sessions(self) -> list[Session]:
        return [self._session(described) for described in self._request("GET", "sessions")["sessions"]]

    def packages(self) -> list[Package]:
        listed = self._request("GET", "packages")["packages"]
        return [Package(p["name"], self._with_token(self._url("packages", p["name"])), p["warm"]) for p in listed]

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

    async def asession(self, checkpoint: Checkpoint | str | None = None, **options: Any) -> Session:
        """Take the arguments of `session`."""
        return await in_thread(lambda: self.session(checkpoint, **options), Session.close)

    async def asessions(self) -> list[Session]:
        return await in_thread(self.sessions)

    async def apackages(self) -> list[Package]:
        return await in_thread(self.packages)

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
class Package:
    """One of a pool's packages. `url` gives each OpenEnv client a fresh VM of it."""

    name: str
    url: str = field(repr=False)  # it may hold the token
    warm: bool = field(compare=False)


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

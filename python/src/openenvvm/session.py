"""Sessions, with their commands and files. Each call that waits has an async twin, whose name starts with `a`."""

from __future__ import annotations

import contextlib
import os
import posixpath
import shutil
import tempfile
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any

from openenvvm import _files, _http
from openenvvm._threads import in_thread
from openenvvm.errors import NoSuchFileError, NotFoundError

if TYPE_CHECKING:
    from openenvvm.pool import Checkpoint, Package, Pool

FOLDER, BYTES = "application/x-tar", "application/octet-stream"
# The pool reports a command's time-out within this many seconds.
TIMEOUT_GRACE_S = 120


@dataclass(frozen=True)
class ExecResult:
    """How a command ended. `truncated` says that a stream was cut at the pool's limit."""

    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool


@dataclass(frozen=True)
class Session:
    """One episode's VM. Give `url` to any OpenEnv client; the VM outlasts the client, until `close`."""

    id: str
    url: str = field(repr=False)  # it may hold the token
    pool: Pool = field(repr=False)
    package: str = field(default="", compare=False)
    healthcheck: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    def fork(self, count: int = 1, *, reseed: bool = True) -> list[Session]:
        """Copy the episode as it is now into `count` sessions."""
        forked = self.pool._request("POST", "sessions", self.id, "fork", body={"count": count, "reseed": reseed})
        return [self.pool._session(child) for child in forked["sessions"]]

    def checkpoint(self, label: str = "") -> Checkpoint:
        """Save the episode as it is now, for `Pool.session` to start from. `label` names it in listings."""
        body = {"label": label} if label else None
        return self.pool._checkpoint(self.pool._request("POST", "sessions", self.id, "checkpoints", body=body))

    def set_egress(self, egress: str) -> None:
        """Change where the VM may connect, and end its open connections. `*` is all that the pool allows."""
        self.pool._request("PUT", "sessions", self.id, "egress", body={"egress": egress})

    @contextlib.contextmanager
    def lease(self) -> Iterator[Session]:
        """Keep the session however long it is idle, and end it when the block or this process does."""
        url = self.pool._url("sessions", self.id, "lease")
        with _http.send("POST", url, b"", {}, self.pool._token, self.pool._timeout_s):
            yield self

    def exec(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        stdin: str | None = None,
        timeout_s: float | None = None,
    ) -> ExecResult:
        """Run a command, which the image's shell reads if it is one string. A lost VM raises `SessionLostError`."""
        words = command if isinstance(command, str) else list(command)
        body = {"command": words, "cwd": cwd, "env": env and dict(env), "user": user, "stdin": stdin}
        url, patience = self.pool._url("sessions", self.id, "exec"), timeout_s and timeout_s + TIMEOUT_GRACE_S
        reply = _http.request("POST", url, {**body, "timeout_s": timeout_s}, self.pool._token, patience)
        return ExecResult(*(reply[key] for key in ("exit_code", "stdout", "stderr", "timed_out", "truncated")))

    def read(self, path: str) -> bytes:
        """Return a file's bytes."""
        with self._get(path) as response:
            if response.headers.get_content_type() == FOLDER:
                raise IsADirectoryError(f"{path} is a folder; use download")
            return response.read()

    def write(self, path: str, data: bytes | str, *, mode: int | None = None, user: str | int | None = None) -> None:
        """Write a file, and make any folders above it. A new one belongs to `user`, or else the image's."""
        content = data.encode() if isinstance(data, str) else bytes(data)
        self._put(path, content, len(content), BYTES, mode=mode, user=user)

    def upload(
        self, source: str | os.PathLike[str], path: str, *, user: str | int | None = None, replace: bool = False
    ) -> None:
        """Copy a local file to `path`, or a folder's content into it. `replace` empties that folder first."""
        if os.path.isdir(source):
            with tempfile.TemporaryFile() as packed:
                _files.pack(source, packed)
                self._put_file(path, packed, FOLDER, user=user, replace=replace)
        else:
            with open(source, "rb") as file:
                self._put_file(path, file, BYTES, mode=os.fstat(file.fileno()).st_mode & 0o777, user=user)

    def download(self, path: str, target: str | os.PathLike[str]) -> None:
        """Copy a file to `target`, or a folder's content into it. Nothing is written outside `target`."""
        with self._get(path) as response:
            if response.headers.get_content_type() == FOLDER:
                _files.unpack(response, os.fspath(target))
            else:
                os.makedirs(os.path.dirname(os.path.abspath(target)), exist_ok=True)
                _files.write(response, os.fspath(target), int(response.headers["Openenvvm-Mode"], 8))

    def grade(
        self,
        command: str | Sequence[str],
        *,
        paths: Sequence[str],
        upload: Mapping[str, str | os.PathLike[str]] | None = None,
        package: Package | str | None = None,
        egress: str | None = None,
        **options: Any,
    ) -> ExecResult:
        """Run a grader in a new session that has nothing of this one but `paths`.

        `upload` maps paths there to local files or folders, such as the tests. `options` are those of `exec`.
        """
        if isinstance(paths, str):
            raise TypeError("paths is a list of paths, not one string")
        with self.pool.session(package=package or self.package or None, egress=egress) as clean:
            for path in outermost(paths):
                self._copy_to(clean, path)
            for path, source in (upload or {}).items():
                clean.upload(source, path, replace=True)
            return clean.exec(command, **options)

    def _copy_to(self, other: Session, path: str) -> None:
        with tempfile.TemporaryFile() as content:
            try:
                with self._get(path) as response:
                    shutil.copyfileobj(response, content)
            except NoSuchFileError:
                return  # the grader finds it as the image has it
            kind, mode = response.headers.get_content_type(), int(response.headers["Openenvvm-Mode"], 8) & 0o777
            other._put_file(path, content, kind, mode=mode, replace=True)

    def _files_url(self, path: str, **query: object) -> str:
        given = {key: value for key, value in query.items() if value is not None}
        return f"{self.pool._url('sessions', self.id, 'files')}?{urllib.parse.urlencode({'path': path, **given})}"

    def _get(self, path: str) -> contextlib.AbstractContextManager[_http.Response]:
        return _http.send("GET", self._files_url(path), None, {}, self.pool._token, self.pool._timeout_s)

    def _put_file(self, path: str, file: IO[bytes], kind: str, **query: Any) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._put(path, file, size, kind, **query)

    def _put(
        self, path: str, data: bytes | IO[bytes], size: int, kind: str, mode: int | None = None, **query: object
    ) -> None:
        url = self._files_url(path, mode=None if mode is None else f"{mode:o}", **query)
        headers = {"Content-Type": kind, "Content-Length": str(size)}
        with _http.send("PUT", url, data, headers, self.pool._token, self.pool._timeout_s):
            pass

    def close(self) -> None:
        if not self.pool._closed:
            with contextlib.suppress(NotFoundError):
                self.pool._request("DELETE", "sessions", self.id)

    async def afork(self, count: int = 1, *, reseed: bool = True) -> list[Session]:
        return await in_thread(lambda: self.fork(count, reseed=reseed), close_all)

    async def acheckpoint(self, label: str = "") -> Checkpoint:
        return await in_thread(lambda: self.checkpoint(label), lambda saved: saved.delete())

    async def aset_egress(self, egress: str) -> None:
        await in_thread(lambda: self.set_egress(egress))

    async def aexec(self, command: str | Sequence[str], **options: Any) -> ExecResult:
        return await in_thread(lambda: self.exec(command, **options))

    async def aread(self, path: str) -> bytes:
        return await in_thread(lambda: self.read(path))

    async def awrite(self, path: str, data: bytes | str, **options: Any) -> None:
        await in_thread(lambda: self.write(path, data, **options))

    async def aupload(self, source: str | os.PathLike[str], path: str, **options: Any) -> None:
        await in_thread(lambda: self.upload(source, path, **options))

    async def adownload(self, path: str, target: str | os.PathLike[str]) -> None:
        await in_thread(lambda: self.download(path, target))

    async def agrade(self, command: str | Sequence[str], **options: Any) -> ExecResult:
        return await in_thread(lambda: self.grade(command, **options))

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


def outermost(paths: Sequence[str]) -> list[str]:
    """Leave out paths inside others, which a link in the outer one could lead anywhere."""
    clean = sorted({posixpath.normpath(path) for path in paths})
    if not all(path.startswith("/") for path in clean):
        raise ValueError(f"paths must be absolute: {list(paths)}")
    return [path for i, path in enumerate(clean) if not any(path.startswith(f"{up.rstrip('/')}/") for up in clean[:i])]

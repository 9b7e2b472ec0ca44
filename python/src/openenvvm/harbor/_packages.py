"""From the folder of a task's environment to a pool that has its package."""

import atexit
import functools
import re
import tempfile
import threading
from pathlib import Path

from harbor.environments.base import SandboxBuildFailedError

from openenvvm._binary import cache_dir, convert, key_of, locked
from openenvvm.errors import StartError
from openenvvm.harbor._options import Options
from openenvvm.pool import Pool

# Harbor runs four trials at once unless it is told otherwise.
STANDBY = 4


def task_dir_of(environment_dir: Path) -> Path:
    """The folder is the task's environment or tests, or a step's tests."""
    for parent in environment_dir.absolute().parents[:3]:
        if (parent / "task.toml").exists():
            return parent
    raise FileNotFoundError(f"there is no task.toml above {environment_dir}, and only a task can be converted")


def package_name(task_name: str, environment_dir: Path) -> str:
    """Name it as `openenvvm convert` does."""
    parts = environment_dir.absolute().relative_to(task_dir_of(environment_dir)).parts
    return task_name if parts == ("environment",) else "__".join([task_name, *parts])


class LocalPool:
    """One pool for all of this process's trials. It converts each task at its first use."""

    def __init__(self, options: Options) -> None:
        self._convert_args = options.convert_args
        self._packages = cache_dir("harbor", key_of(*options.convert_args))
        self._converted: set[tuple[Path, bool]] = set()
        # Each session narrows this to Harbor's policy, which may have hosts that the task does not name.
        args = ["--egress", "public", *options.args]
        # Harbor bounds each start and each phase.
        self.pool = Pool(self._packages, size=STANDBY, args=args, timeout_s=None)
        atexit.register(self.pool.close)

    def package_for(self, environment_dir: Path, force_build: bool) -> str:
        task_dir = task_dir_of(environment_dir).resolve()
        # Tasks of different sets may have one name.
        name = f"{re.sub(r'[^A-Za-z0-9_-]', '-', task_dir.name)[:64]}-{key_of(str(task_dir))[:8]}"
        with locked(self._packages / f".{name}.lock"):
            if (task_dir, force_build) not in self._converted:
                self._convert(task_dir, name, force_build)
                # A separate verifier never forces a build, and must not undo one.
                self._converted |= {(task_dir, force_build), (task_dir, False)}
        return package_name(name, environment_dir)

    def _convert(self, task_dir: Path, name: str, force_build: bool) -> None:
        """As a set of one, it is skipped if it has not changed, and shares the layers of the tasks before it."""
        forced = ["--force", "--force-build"] if force_build else []
        with tempfile.TemporaryDirectory(prefix="openenvvm-") as tasks:
            Path(tasks, name).symlink_to(task_dir)
            try:
                convert(tasks, self._packages, [*forced, *self._convert_args])
            except StartError as error:
                raise SandboxBuildFailedError(str(error).replace(f"{tasks}/{name}", str(task_dir))) from error


_making = threading.Lock()
_local_pool = functools.cache(LocalPool)


def local_pool(options: Options) -> LocalPool:
    with _making:
        return _local_pool(options)

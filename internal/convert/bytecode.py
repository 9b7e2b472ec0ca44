"""Compile an image's Python files, so that no boot has to.

Runs as root in a build step on top of the image. It must work on any Python
that an image may have, so it keeps to what 3.7 offers. A library's bytecode goes
where Python would put it. All other goes aside, so that a task's folders stay as they are.
"""

from __future__ import annotations

import concurrent.futures
import functools
import hashlib
import importlib.util
import marshal
import os
import pathlib
import re
import struct
import subprocess
import sys
import warnings
from typing import Iterator

# Compiled code by the hash of its source. It outlives the build, so an edit to
# an environment recompiles only the files that changed.
CACHE = "/run/openenvvm-bytecode"
NOT_FILES = ("/proc", "/sys", "/dev", "/run")
CHECKED_BY_TIME = 0
LIBRARY = re.compile(r"/lib(64)?/(python|pypy)\d[^/]*/")
# Repeated in guest/agent/spec.go.
ASIDE = "__pycache__/openenvvm"


def is_other_python(folder: str, files: list[str]) -> bool:
    """Tell whether a folder is the library of another version of Python."""
    name = os.path.basename(folder)
    ours = f"python{sys.version_info[0]}.{sys.version_info[1]}"
    return name.startswith(("python2.", "python3.")) and name != ours and "pyvenv.cfg" not in files


def has_acl(path: str) -> bool:
    """Tell whether a copy of a file's mode would give more than the file does."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


def chosen_paths() -> set[str] | None:
    """Return the only sources to compile and the folders above them, if changes.py has chosen some."""
    if "OPENENVVM_SOURCES" not in os.environ:
        return None
    with open(os.environ["OPENENVVM_SOURCES"], "rb") as file:
        chosen = set(os.fsdecode(file.read()).split("\0"))
    return chosen | {str(folder) for path in chosen for folder in pathlib.PurePath(path).parents}


def sources(root: str, venvs: list[str]) -> Iterator[str]:
    """Yield the files under root for this interpreter, and collect the other venvs."""
    chosen = chosen_paths()
    for folder, subfolders, files in os.walk(root):
        if chosen is not None:
            subfolders[:] = [name for name in subfolders if os.path.join(folder, name) in chosen]
        if folder != root and "pyvenv.cfg" in files:
            venvs.append(folder)
        elif folder not in NOT_FILES and not is_other_python(folder, files) and not has_acl(folder):
            paths = (os.path.join(folder, name) for name in files if name.endswith(".py"))
            yield from (path for path in paths if chosen is None or path in chosen)
            continue
        subfolders.clear()


def code_for(path: str) -> bytes:
    with open(path, "rb") as file:
        source = file.read()
    cached = os.path.join(CACHE, hashlib.sha256(importlib.util.MAGIC_NUMBER + source).hexdigest())
    try:
        with open(cached, "rb") as file:
            return file.read()
    except FileNotFoundError:
        pass
    # Python corrects the file name in the code when it imports it.
    code = marshal.dumps(compile(source, path, "exec", dont_inherit=True))
    partial = f"{cached}.{os.urandom(8).hex()}"
    with open(partial, "wb") as out:
        out.write(code)
    os.replace(partial, cached)
    return code


def make_folder_like(model: str, folder: str) -> None:
    stat = os.stat(model)
    os.makedirs(folder, exist_ok=True)
    os.chown(folder, stat.st_uid, stat.st_gid)
    os.chmod(folder, stat.st_mode & 0o777)


def mirror(folder: str, aside: str) -> None:
    """Make a folder's counterpart, which is closed to those to whom the folder is."""
    if not os.path.isdir(aside + folder):
        if folder != "/":
            mirror(os.path.dirname(folder), aside)
        make_folder_like(folder, aside + folder)


def compile_file(aside: str, path: str) -> None:
    # For a file in the root folder, Python gives a relative path.
    target = os.path.join("/", importlib.util.cache_from_source(path))
    try:
        stat = os.stat(path)
        stamp = struct.pack("<III", CHECKED_BY_TIME, int(stat.st_mtime) & 0xFFFFFFFF, stat.st_size & 0xFFFFFFFF)
        header = importlib.util.MAGIC_NUMBER + stamp
        if os.path.exists(target):
            with open(target, "rb") as file:
                old = file.read(len(header))
            if old == header or old[4:8] != header[4:8]:
                return
        if has_acl(path):
            return
        code = code_for(path)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return  # templates, test data and broken links: Python could not import them either

    # Owners and modes are those that an import by the source's owner would leave.
    if not LIBRARY.search(path):
        target = aside + target
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        parent = os.stat(os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        os.chown(folder, parent.st_uid, parent.st_gid)
    with open(target, "wb") as out:
        out.write(header + code)
    os.chown(target, stat.st_uid, stat.st_gid)
    os.chmod(target, stat.st_mode & 0o666 | 0o200)


def main() -> None:
    warnings.simplefilter("ignore")
    root, library = sys.argv[1], os.path.dirname(os.__file__)
    aside = sys.argv[2] if len(sys.argv) > 2 else os.path.join(library, ASIDE)
    venvs: list[str] = []
    paths = list(sources(root, venvs))
    folders = {folder: os.stat(folder) for folder in {library, *map(os.path.dirname, paths)}}
    for folder in {os.path.dirname(path) for path in paths if not LIBRARY.search(path)}:
        mirror(folder, aside)
    with concurrent.futures.ProcessPoolExecutor() as pool:
        list(pool.map(functools.partial(compile_file, aside), paths, chunksize=64))
    for folder, before in folders.items():
        if os.stat(folder).st_mtime_ns != before.st_mtime_ns:
            os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    print(f"{len(paths)} files under {root}", flush=True)
    for venv in venvs:
        python = os.path.join(venv, "bin", "python")
        if os.access(python, os.X_OK):
            subprocess.run([python, "-I", "-S", "-B", __file__, venv, aside], check=False)


if __name__ == "__main__":
    main()

"""Compile an image's Python files, so that no boot has to, and look for extended attributes.

Runs as root in a build step on top of the image. It must work on any Python
that an image may have, so it keeps to what 3.7 offers.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import importlib.util
import marshal
import os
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
# Repeated in bytecode.go.
PLAIN_MARKER = "/run/openenvvm-plain"
# "docker export" keeps the first, and the second is the engine's own.
HARMLESS_ATTRIBUTES = {"security.capability", "security.selinux"}


def is_other_python(folder: str, files: list[str]) -> bool:
    """Tell whether a folder is the library of another version of Python."""
    name = os.path.basename(folder)
    ours = f"python{sys.version_info[0]}.{sys.version_info[1]}"
    return name.startswith(("python2.", "python3.")) and name != ours and "pyvenv.cfg" not in files


def sources(root: str, venvs: list[str]) -> Iterator[str]:
    """Yield the files under root for this interpreter, and collect the other venvs."""
    for folder, subfolders, files in os.walk(root):
        if folder != root and "pyvenv.cfg" in files:
            venvs.append(folder)
        elif folder not in NOT_FILES and not is_other_python(folder, files):
            yield from (os.path.join(folder, name) for name in files if name.endswith(".py"))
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


def compile_file(path: str) -> None:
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
        code = code_for(path)
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return  # templates, test data and broken links: Python could not import them either

    # Owners and modes are those that an import by the source's owner would leave.
    folder = os.path.dirname(target)
    if not os.path.isdir(folder):
        parent = os.stat(os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        os.chown(folder, parent.st_uid, parent.st_gid)
    with open(target, "wb") as out:
        out.write(header + code)
    os.chown(target, stat.st_uid, stat.st_gid)
    os.chmod(target, stat.st_mode & 0o666 | 0o200)


def has_attributes(folder: str) -> bool:
    for entry in os.scandir(folder):
        if entry.path not in NOT_FILES and (
            not HARMLESS_ATTRIBUTES.issuperset(os.listxattr(entry.path, follow_symlinks=False))
            or (entry.is_dir(follow_symlinks=False) and has_attributes(entry.path))
        ):
            return True
    return False


def main() -> None:
    warnings.simplefilter("ignore")
    venvs: list[str] = []
    paths = list(sources(sys.argv[1], venvs))
    folders = {folder: os.stat(folder) for folder in set(map(os.path.dirname, paths))}
    with concurrent.futures.ProcessPoolExecutor() as pool:
        list(pool.map(compile_file, paths, chunksize=64))
    for folder, before in folders.items():
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    print(f"{len(paths)} files under {sys.argv[1]}", flush=True)
    for venv in venvs:
        python = os.path.join(venv, "bin", "python")
        if os.access(python, os.X_OK):
            subprocess.run([python, "-I", "-S", "-B", __file__, venv], check=False)
    with contextlib.suppress(OSError, RecursionError):
        if sys.argv[1] == "/" and not has_attributes("/"):
            open(PLAIN_MARKER, "w").close()


if __name__ == "__main__":
    main()

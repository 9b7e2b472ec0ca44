"""Print what an engine loses when it gives out an image's files: their exact times and extended attributes.

Runs as root in a build step on top of the image, and keeps to what Python 3.7 offers.
rootfs/listing.go has the format.
"""

from __future__ import annotations

import os
import struct
import sys
from typing import Callable

NOT_FILES = (b"/proc", b"/sys", b"/dev", b"/run")
# This one is the engine's own.
IGNORED_ATTRIBUTE = "security.selinux"


def birth_time_reader() -> Callable[[bytes], tuple[int, int] | None]:
    """Python has no call for a file's birth time, and uv compares that of a project's src folder."""
    try:
        import ctypes
    except ImportError:
        return lambda _: None
    syscall, result = ctypes.CDLL(None).syscall, ctypes.create_string_buffer(256)
    statx = {"x86_64": 332, "aarch64": 291}.get(os.uname().machine, -1)
    no_follow, birth_time, offset = 0x100, 0x800, 80

    def read(path: bytes) -> tuple[int, int] | None:
        failed = syscall(statx, 0, path, no_follow, birth_time, result)
        if failed or not struct.unpack_from("I", result)[0] & birth_time:
            return None
        return struct.unpack_from("qI", result, offset)

    return read


def attributes(path: bytes) -> list[bytes]:
    """Return names and values in turn."""
    try:
        names = [name for name in os.listxattr(path, follow_symlinks=False) if name != IGNORED_ATTRIBUTE]
    except OSError:
        return []  # the engine's file system has none
    return [part for name in names for part in (os.fsencode(name), os.getxattr(path, name, follow_symlinks=False))]


def record(path: bytes, stat: os.stat_result, birth_of: Callable[[bytes], tuple[int, int] | None]) -> bytes:
    strings = [path, *attributes(path)]
    modified, changed = divmod(stat.st_mtime_ns, 10**9), divmod(stat.st_ctime_ns, 10**9)
    times = struct.pack("<qIqIqIH", *modified, *changed, *(birth_of(path) or modified), len(strings))
    return times + b"".join(struct.pack("<H", len(text)) + text for text in strings)


def main() -> None:
    birth_of, folders = birth_time_reader(), [b"/"]
    while folders:
        for entry in os.scandir(folders.pop()):
            if entry.path in NOT_FILES:
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.append(entry.path)
            sys.stdout.buffer.write(record(entry.path, entry.stat(follow_symlinks=False), birth_of))


if __name__ == "__main__":
    main()

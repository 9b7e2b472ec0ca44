"""Write a tar of the files that differ from an earlier root disk's, with the bytecode of those that are Python.

Runs as root in a build step on top of the image, beside listing.py and bytecode.py, and keeps to what Python 3.7
offers. It fails if the difference is too large to be an edit. rootfs/patch.go has the formats.
"""

from __future__ import annotations

import glob
import io
import os
import stat
import subprocess
import sys
import tarfile

# In isolated mode, Python does not look beside the script.
HERE = os.path.dirname(__file__)
sys.path.insert(0, HERE)

import listing  # noqa: E402

# Past either of these, writing the whole disk is about as quick.
MAX_FILES, MAX_BYTES = 5000, 64 << 20
IGNORED = b"-"
# Repeated in guest/agent/spec.go.
ASIDE = b"__pycache__/openenvvm"


def read_stamps() -> dict[bytes, bytes]:
    with open(os.path.join(HERE, "stamps"), "rb") as file:
        fields = file.read().split(b"\0")
    return dict(zip(fields[::2], fields[1::2]))


def find_changes(stamps: dict[bytes, bytes]) -> dict[bytes, os.stat_result]:
    changes, size, folders = {}, 0, [b"/"]
    while folders:
        for entry in os.scandir(folders.pop()):
            stamp = stamps.pop(entry.path, None)
            if stamp == IGNORED:
                continue
            if stamp is None:
                sys.exit(f"{entry.path!r} is new")
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                folders.append(entry.path)
            if stamp != b"%d %d" % (status.st_mtime_ns, status.st_ctime_ns):
                changes[entry.path] = status
                size += status.st_size
            if len(changes) > MAX_FILES or size > MAX_BYTES:
                sys.exit("too much has changed")
    for path, stamp in stamps.items():
        if stamp != IGNORED:
            sys.exit(f"{path!r} has gone")
    return changes


def compile_sources(sources: list[bytes]) -> list[bytes]:
    """Return the paths of the sources' bytecode."""
    if not sources:
        return []
    chosen = os.path.join(HERE, "sources")
    with open(chosen, "wb") as file:
        file.write(b"\0".join(sources))
    command = [sys.executable, "-I", "-S", "-B", os.path.join(HERE, "bytecode.py"), "/"]
    subprocess.run(command, env={**os.environ, "OPENENVVM_SOURCES": chosen}, check=True)
    aside = os.path.join(os.fsencode(os.path.dirname(os.__file__)), ASIDE)
    stems = [os.path.join(os.path.dirname(path), b"__pycache__", os.path.basename(path)[:-3]) for path in sources]
    return [path for stem in stems for top in (b"", aside) for path in glob.glob(glob.escape(top + stem) + b".*.pyc")]


def add(archive: tarfile.TarFile, path: bytes) -> None:
    status, member = os.lstat(path), tarfile.TarInfo(os.fsdecode(path))
    member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    member.uid, member.gid = status.st_uid, status.st_gid
    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
        member.size = status.st_size
        with open(path, "rb") as file:
            return archive.addfile(member, file)
    if stat.S_ISDIR(status.st_mode):
        member.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode) and status.st_nlink == 1:
        member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(os.readlink(path))
    else:
        sys.exit(f"{path!r} has hard links, or is no plain file")
    archive.addfile(member)


def main() -> None:
    changes, birth_of = find_changes(read_stamps()), listing.birth_time_reader()
    # The times are taken before compiling changes those of folders. A whole listing leaves /run out too.
    listed = [path for path in changes if not (path + b"/").startswith(b"/run/")]
    records = b"".join(listing.record(path, changes[path], birth_of) for path in listed)
    bytecode = compile_sources([path for path in changes if path.endswith(b".py")])
    with tarfile.open(sys.argv[1], "w", format=tarfile.GNU_FORMAT) as archive:
        first = tarfile.TarInfo("listing")
        first.size = len(records)
        archive.addfile(first, io.BytesIO(records))
        for path in sorted({*changes, *bytecode}):
            add(archive, path)


if __name__ == "__main__":
    main()

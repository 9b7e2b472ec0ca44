"""Write the bytecode that is newer than a file to standard output, as a tar.

Runs as root in a VM, after bytecode.py. It keeps to what Python 3.7 offers.
"""

import os
import sys
import tarfile

NOT_FILES = ("/proc", "/sys", "/dev", "/run")
# Repeated in guest/agent/spec.go.
ASIDE = "__pycache__/openenvvm"


def main() -> None:
    since = os.stat(sys.argv[1]).st_mtime
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=1 << 16) as out:
        for folder, subfolders, files in os.walk("/"):
            if folder in NOT_FILES:
                subfolders.clear()
            elif os.path.basename(folder) == "__pycache__" or ASIDE in folder:
                paths = [os.path.join(folder, name) for name in sorted(files)]
                fresh = [path for path in paths if os.lstat(path).st_mtime >= since]
                for path in [folder, *fresh] if fresh or ASIDE in folder else []:
                    out.add(path, recursive=False)


if __name__ == "__main__":
    main()

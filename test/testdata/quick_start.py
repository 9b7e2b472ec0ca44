"""Scores completions as TRL's quick start does: its reset is local, and it steps a server that was never reset."""

import sys

from openenv.core.generic_client import GenericEnvClient

with GenericEnvClient(base_url=sys.argv[1]).sync() as env:
    print("rewards:", [env.step({"note": completion}).reward for completion in ("first", "second")])

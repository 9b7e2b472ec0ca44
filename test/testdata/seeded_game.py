"""Plays one seeded game again and again at a URL, and prints each different course that it took."""

import sys
import time

from openenv.core.generic_client import GenericEnvClient

from openenvvm import Pool

url, courses = sys.argv[1], set()
for _ in range(5):
    while Pool(url).status()["standby"] == 0:
        time.sleep(0.5)
    with GenericEnvClient(base_url=url).sync() as env:
        result = env.reset(seed=7)
        boards = []
        while not result.done:
            result = env.step({"cell": result.observation["legal_moves"][0]})
            boards.append(result.observation["board"])
    courses.add(" ".join(boards))
print(*sorted(courses), sep="\n")

"""Given a pool's URL and an action, plays two episodes at once with the stock client, then a fork and a checkpoint."""

import json
import sys

from openenv.core.generic_client import GenericEnvClient

from openenvvm import Pool

url, action = sys.argv[1], json.loads(sys.argv[2])
pool = Pool(url)


def connect(address):
    return GenericEnvClient(base_url=address, connect_timeout_s=600, message_timeout_s=600).sync()


def steps_after(env, more):
    for _ in range(more):
        env.step(action)
    return env.state()["step_count"]


with connect(url) as first, connect(url) as second:
    first.reset()
    second.reset()
    assert (steps_after(first, 2), steps_after(second, 1), steps_after(first, 0)) == (2, 1, 2)
    assert first.state()["episode_id"] != second.state()["episode_id"]
    assert pool.status()["sessions"] == 2
print("two episodes were isolated")

with pool.session() as parent, connect(parent.url) as env:
    env.reset()
    assert steps_after(env, 1) == 1
    with parent.fork()[0] as child, connect(child.url) as forked:
        assert (steps_after(forked, 2), steps_after(env, 1)) == (3, 2)
    checkpoint = parent.checkpoint()
print("a fork carried on")

with pool.session(checkpoint) as resumed, connect(resumed.url) as env:
    assert steps_after(env, 1) == 3
checkpoint.delete()
print("a checkpoint carried on")

"""Given a URL and an action, resets and takes three steps with the stock client."""

import json
import sys

from openenv.core.generic_client import GenericEnvClient

with GenericEnvClient(base_url=sys.argv[1], connect_timeout_s=600, message_timeout_s=600).sync() as env:
    env.reset()
    for _ in range(3):
        print(env.step(json.loads(sys.argv[2])).observation)
    state = env.state()
    print("steps:", state.get("step_count") or state["steps"])  # the second is the probe's word

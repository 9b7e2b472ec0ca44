"""Play a group of rollouts from one shared mid-episode state, as GRPO wants them.

python group_rollouts.py PACKAGE_OR_POOL_URL     # of envs/tictactoe_env
"""

import asyncio
import random
import statistics
import sys

from openenv.core.generic_client import GenericEnvClient

from openenvvm import Pool, Session

GROUP_SIZE = 8


async def rollout(session: Session, legal_moves: list[int]) -> tuple[str, float]:
    # There is no reset: the child carries on its parent's game.
    async with session, GenericEnvClient(base_url=session.url) as env:
        while True:
            result = await env.step({"cell": random.choice(legal_moves)})
            if result.done:
                return result.observation["board"], result.reward or 0.0
            legal_moves = result.observation["legal_moves"]


async def main(target: str) -> None:
    async with Pool(target, size=1) as pool, await pool.asession() as parent:
        async with GenericEnvClient(base_url=parent.url) as env:
            await env.reset()
            shared = (await env.step({"cell": 4})).observation
        print("shared state:", shared["board"])
        children = await parent.afork(GROUP_SIZE)
        results = await asyncio.gather(*(rollout(child, shared["legal_moves"]) for child in children))

    baseline = statistics.mean(reward for _, reward in results)
    for board, reward in results:
        print(f"{board}  reward {reward:+.0f}  advantage {reward - baseline:+.2f}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

"""Search the board game's tree with forks, and compare that with random play.

    python tree_search.py PACKAGE_OR_POOL_URL [GAMES]     # of envs/tictactoe_env

The search knows no rule of the game. It tries moves in copies of the live
episode, whose opponents are reseeded, so it cannot see the real one's replies.
"""

import asyncio
import math
import random
import statistics
import sys
from collections import defaultdict
from typing import Any

from openenv.core.generic_client import GenericEnvClient

from openenvvm import Pool, Session

SIMULATIONS_PER_MOVE = 3
PARALLEL_FORKS = 4
RANDOM_GAMES = 100

Observation = dict[str, Any]


class Search:
    """Monte Carlo tree search. The tree is keyed by board, so it serves later moves and games too."""

    def __init__(self) -> None:
        self.rewards: defaultdict[tuple[str, int], list[float]] = defaultdict(list)

    def score(self, board: str, move: int, exploration: float) -> float:
        seen = self.rewards[board, move]
        bonus = exploration / math.sqrt(len(seen)) if seen else exploration * 10
        return sum(seen) / (len(seen) + 1) + bonus + random.random() / 1000

    def best(self, state: Observation, exploration: float = 0.0) -> int:
        moves: list[int] = state["legal_moves"]
        return max(moves, key=lambda move: self.score(state["board"], move, exploration))

    async def simulate(self, fork: Session, state: Observation) -> None:
        path = []
        async with fork, GenericEnvClient(base_url=fork.url) as env:
            while True:
                move = self.best(state, exploration=1.0)
                path.append((state["board"], move))
                result = await env.step({"cell": move})
                if result.done:
                    break
                state = result.observation
        # The discount prefers a win now to one that the opponent may yet prevent.
        for moves_left, edge in enumerate(reversed(path)):
            self.rewards[edge].append((result.reward or 0.0) * 0.8**moves_left)

    async def choose(self, session: Session, state: Observation) -> int:
        moves = state["legal_moves"]
        while len(moves) > 1:
            done = sum(len(self.rewards[state["board"], move]) for move in moves)
            if done >= SIMULATIONS_PER_MOVE * len(moves):
                break
            forks = await session.afork(PARALLEL_FORKS)
            await asyncio.gather(*(self.simulate(fork, state) for fork in forks))
        return self.best(state)


async def mean_reward(pool: Pool, games: int, search: Search | None) -> float:
    rewards = []
    async with await pool.asession() as session, GenericEnvClient(base_url=session.url) as env:
        for _ in range(games):
            result = await env.reset()
            while not result.done:
                state = result.observation
                move = await search.choose(session, state) if search else random.choice(state["legal_moves"])
                result = await env.step({"cell": move})
            rewards.append(result.reward or 0.0)
    return statistics.mean(rewards)


async def main(target: str, games: int) -> None:
    async with Pool(target, size=1) as pool:
        print(f"random play: mean reward {await mean_reward(pool, RANDOM_GAMES, None):+.2f} in {RANDOM_GAMES} games")
        print(f"tree search: mean reward {await mean_reward(pool, games, Search()):+.2f} in {games} games")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 5))

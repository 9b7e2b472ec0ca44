"""Train on envs/tictactoe_env with TRL, against a pool.

python trl_board.py URL            # trains; needs trl and datasets
python trl_board.py URL --check    # plays as TRL would, with random moves in place of a model
"""

import random
import sys
from typing import Any

from openenv.core.generic_client import GenericEnvClient

URL = next((word for word in sys.argv if "://" in word), "http://127.0.0.1:8000")
PROMPT = "You are X in tic-tac-toe. Win by calling play with a free cell. The board, row by row: "


class Board:
    """TRL makes one for each rollout, and offers its public methods, but for reset, as tools."""

    def __init__(self) -> None:
        self._env: Any = None
        self.reward = 0.0
        self.done = False

    def reset(self, **_: Any) -> str:
        if self._env:
            self._env.close()
        self._env = GenericEnvClient(base_url=URL).sync()  # a new socket, and so a new VM
        self.reward, self.done = 0.0, False
        return str(self._env.reset().observation["board"])

    def play(self, cell: int) -> str:
        """Take a cell, and see the board after the opponent's move.

        Args:
            cell: A free cell, from 0 at the top left to 8 at the bottom right.

        Returns:
            The board, row by row.
        """
        result = self._env.step({"cell": cell})
        self.reward, self.done = result.reward or 0.0, result.done
        return str(result.observation["board"])


def reward(environments: list[Board], **_: Any) -> list[float]:
    return [board.reward for board in environments]


def train() -> None:
    from datasets import Dataset
    from trl import GRPOTrainer

    dataset = Dataset.from_dict({"prompt": [[{"role": "user", "content": PROMPT}]] * 1024})
    GRPOTrainer(model="Qwen/Qwen3-0.6B", train_dataset=dataset, reward_funcs=reward, environment_factory=Board).train()


def check() -> None:
    boards = [Board() for _ in range(4)]
    for batch in range(2):
        seen = [board.reset(prompt=PROMPT) for board in boards]
        for board, cells in zip(boards, seen, strict=True):
            while not board.done:
                cells = board.play(random.choice([cell for cell, mark in enumerate(cells) if mark == "."]))
        print(f"batch {batch}: rewards {reward(boards)}")


if __name__ == "__main__":
    check() if "--check" in sys.argv else train()

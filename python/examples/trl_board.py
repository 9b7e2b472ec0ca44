"""Train on envs/tictactoe_env with TRL's GRPO, against a pool.

    pip install trl==1.20.0 openenv
    python trl_board.py URL [--model NAME_OR_FOLDER] [--steps N]
    python trl_board.py URL --check    # plays as TRL would, with random moves; needs no TRL

It runs on a CPU too. A pool with "-n 8 --max 8" has a VM ready for each rollout of a batch.
"""

import argparse
import contextlib
import functools
import logging
import random
from collections.abc import Callable
from typing import Any

from openenv.core.generic_client import GenericEnvClient

ROLLOUTS_PER_BATCH = 8
PROMPT = "You are X in tic-tac-toe. Call play with a free cell until the game is over. "
LOST = "The environment has failed. Stop here."
OUTCOMES = {1.0: "You won", 0.0: "It is a draw", -1.0: "You lost"}


class Rollout:
    """One episode at a time, each in a VM of its own. TRL offers every public method but reset as a tool."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._env: Any = None
        self.reward = 0.0
        self.lost = False

    def _start(self) -> Any:
        """Return the first result, or None if the episode is lost."""
        self._close()
        self.lost = False
        self._env = GenericEnvClient(base_url=self._url).sync()  # a new socket, and so a new VM
        return self._call(self._env.reset)

    def _step(self, **action: Any) -> Any:
        """Return the result of an action that is known to be valid, or None if the episode is lost."""
        return None if self.lost else self._call(lambda: self._env.step(action))

    def _call(self, request: Callable[[], Any]) -> Any:
        try:
            return request()
        except Exception as error:
            # TRL would turn this into text for the model, and score the rollout as if the policy had failed.
            logging.warning("A rollout is left out of training: %s", error)
            self.lost = True
            return None

    def _close(self) -> None:
        if self._env:
            with contextlib.suppress(Exception):  # a socket that is broken has ended its session already
                self._env.close()
        self._env = None


class Board(Rollout):
    """Scores 1 for a win, 0 for a draw and -1 for a loss. A game that is left unfinished scores less than any."""

    def reset(self, **_: Any) -> str:
        self.reward, self.outcome = -2.0, ""
        return self._show(self._start())

    def play(self, cell: int) -> str:
        """Take a cell, and see the board after the opponent's move.

        Args:
            cell: A free cell, from 0 at the top left to 8 at the bottom right.

        Returns:
            The board row by row, and the free cells or how the game ended.
        """
        if self.lost:
            return LOST
        if self.outcome:
            return f"{self.outcome}. The game is over."
        # The policy's mistakes are caught here, so any error from the server is not its fault.
        if type(cell) is not int or cell not in self.free_cells:
            return f"That is not a free cell. Choose from {self.free_cells}."
        # Each move earns a little, so that a model which never finishes a game still has something to learn from.
        self.reward += 0.1
        return self._show(self._step(cell=cell))

    def _show(self, result: Any) -> str:
        if result is None:
            return LOST
        board = result.observation["board"]
        self.free_cells: list[int] = result.observation["legal_moves"]
        if not result.done:
            return f"Board: {board} Free cells: {self.free_cells}"
        self.reward, self.outcome = result.reward, OUTCOMES[result.reward]
        return f"Board: {board} {self.outcome}. The game is over."


def reward(environments: list[Rollout], **_: Any) -> list[float | None]:
    """TRL leaves a reward of None out of its group's mean, and gives that rollout no advantage."""
    for rollout in environments:
        rollout._close()  # the pool can then ready the next VMs while the model trains
    if all(rollout.lost for rollout in environments):
        raise RuntimeError("every rollout of a batch was lost; check that the pool serves, and read its log")
    return [None if rollout.lost else rollout.reward for rollout in environments]


def make_trainer(args: argparse.Namespace, rows: list[dict[str, Any]], environment_factory: Any) -> Any:
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=ROLLOUTS_PER_BATCH,
        num_generations=ROLLOUTS_PER_BATCH // 2,
        shuffle_dataset=False,  # so that each batch of trl_mix.py has both environments
        max_completion_length=768,
        max_tool_calling_iterations=9,
        # Thinking would use up the completion before the first move.
        chat_template_kwargs={"enable_thinking": False},
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(),
        logging_steps=1,
    )
    return GRPOTrainer(
        model=args.model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        reward_funcs=reward,
        environment_factory=environment_factory,
    )


def board_rows(count: int) -> list[dict[str, Any]]:
    return [{"prompt": [{"role": "user", "content": PROMPT}]} for _ in range(count)]


def check(url: str) -> None:
    boards = [Board(url) for _ in range(4)]
    for batch in range(2):
        for board in boards:
            board.reset()
        for board in boards:
            while not (board.outcome or board.lost):
                board.play(random.choice(board.free_cells))
        print(f"batch {batch}: rewards {reward(list(boards))}")


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000", help="the pool's URL")
    parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="a model that can call tools")
    parser.add_argument("--steps", type=int, default=100, help="how many optimiser steps to take")
    parser.add_argument("--output", default="trained", help="the folder for the trained model")
    return parser


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--check", action="store_true", help="play random moves in place of training")
    args = parser.parse_args()
    if args.check:
        return check(args.url)
    trainer = make_trainer(args, board_rows(1024), functools.partial(Board, args.url))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

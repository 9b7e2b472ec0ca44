"""Train on two environments at once with TRL's GRPO, against one pool.

    sudo openenvvm pool envs/tictactoe_env envs/code_env -n 8 --max 8
    python trl_mix.py URL [--model NAME_OR_FOLDER] [--steps N]

It needs trl_board.py beside it, and what that needs.
"""

import functools
import random
from typing import Any

from trl_board import LOST, Board, Rollout, board_rows, make_parser, make_trainer


class Calculator(Rollout):
    """Scores 1 if the last program printed the product, 0 if it printed something else, and -1 if none was run."""

    def reset(self, a: int, b: int, **_: Any) -> str:
        self.reward, self.product = -1.0, a * b
        return f"Print {a} * {b}." if self._start() else LOST

    def run(self, code: str) -> str:
        """Run a Python program.

        Args:
            code: The program's text.

        Returns:
            What it printed.
        """
        result = self._step(code=str(code))
        if result is None:
            return LOST
        self.reward = float(result.observation["stdout"].strip() == str(self.product))
        return str(result.observation["stdout"] + result.observation["stderr"])[-200:]


def mixed_rows(pairs: int) -> list[dict[str, Any]]:
    """The column "environment" chooses a row's class, whose reset gets the other columns."""
    rows = []
    for board in board_rows(pairs):
        numbers = {"a": random.randrange(100), "b": random.randrange(100)}
        rows.append({**board, **numbers, "environment": "board"})
        rows.append({"prompt": [{"role": "user", "content": "Use run. "}], **numbers, "environment": "code"})
    return rows


def factories(url: str) -> dict[str, Any]:
    """A pool of several packages serves each below its name."""
    return {
        "board": functools.partial(Board, f"{url}/_vm/packages/tictactoe_env"),
        "code": functools.partial(Calculator, f"{url}/_vm/packages/code_env"),
    }


def main() -> None:
    args = make_parser(__doc__).parse_args()
    trainer = make_trainer(args, mixed_rows(512), factories(args.url))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()

"""Tic-tac-toe: the agent plays X against an opponent that moves at random."""

import random
from typing import Any
from uuid import uuid4

from openenv.core.env_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State
from pydantic import Field

LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
EMPTY = "."
REWARDS = {"X": 1.0, "O": -1.0, None: 0.0}

# Made at import, as in most environments, so every clone of a VM starts with a copy.
opponent = random.Random()


class Move(Action):
    cell: int = Field(ge=0, le=8, description="The cell to take, counted row by row from the top left")


class Board(Observation):
    board: str = Field(description="Nine characters, row by row: X, O or a dot")
    legal_moves: list[int]


class TicTacToe(Environment[Move, Board, State]):
    def __init__(self) -> None:
        super().__init__()
        self._cells = [EMPTY] * 9
        self._episode_id = str(uuid4())

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Board:
        if seed is not None:
            opponent.seed(seed)
        self._cells = [EMPTY] * 9
        self._episode_id = episode_id or str(uuid4())
        return self._observe()

    def step(self, action: Move, timeout_s: float | None = None, **kwargs: Any) -> Board:
        if action.cell not in self._legal_moves():
            raise ValueError(f"cell {action.cell} is not among the legal moves {self._legal_moves()}")
        self._cells[action.cell] = "X"
        if moves := self._legal_moves():
            self._cells[opponent.choice(moves)] = "O"
        return self._observe()

    @property
    def state(self) -> State:
        return State(episode_id=self._episode_id, step_count=self._cells.count("X"))

    def _winner(self) -> str | None:
        cells = self._cells
        return next((cells[a] for a, b, c in LINES if EMPTY != cells[a] == cells[b] == cells[c]), None)

    def _legal_moves(self) -> list[int]:
        return [] if self._winner() else [cell for cell, mark in enumerate(self._cells) if mark == EMPTY]

    def _observe(self) -> Board:
        moves = self._legal_moves()
        return Board(board="".join(self._cells), legal_moves=moves, done=not moves, reward=REWARDS[self._winner()])


app = create_app(TicTacToe, Move, Board, env_name="tictactoe_env")

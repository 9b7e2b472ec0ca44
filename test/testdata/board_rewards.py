"""Checks what the TRL example tells the model and how it scores a rollout, against a pool of envs/tictactoe_env."""

import os
import sys

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../../python/examples"))

from trl_board import Board, reward  # noqa: E402

quitter, clumsy, finisher = boards = [Board(sys.argv[1]) for _ in range(3)]
for board in boards:
    board.reset()
for cell in (4, 4, 9, "5", True):
    said = clumsy.play(cell)
assert "not a free cell" in said and not clumsy.lost, said
while not finisher.outcome:
    said = finisher.play(finisher.free_cells[0])
score = finisher.reward
assert "The game is over" in said and "The game is over" in finisher.play(0), said

at_once, after_one_move, finished = reward(boards)
assert at_once < after_one_move < -1 <= finished == score, (at_once, after_one_move, finished)
print("quitting scores less than losing")

"""Takes two GRPO steps with the example's trainer, kills one rollout's VM in each, and looks at each one's gradient."""

import json
import os
import signal
import sys
import urllib.request

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../../python/examples"))

import trl_board  # noqa: E402

args = trl_board.make_parser(None).parse_args()
pool, most_vms, kills = args.url.partition("/_vm/")[0], 0, []


def get(route):
    with urllib.request.urlopen(pool + route) as reply:
        return json.load(reply)


class KilledBoard(trl_board.Board):
    """The first to move in each batch has its VM killed."""

    def reset(self, **row):
        global most_vms
        first = super().reset(**row)
        self.vmm = get("/_vm/sessions")["sessions"][-1]["pid"]
        status = get("/_vm/status")
        most_vms = max(most_vms, status["sessions"] + status["standby"])
        return first

    def _step(self, **action):
        if trainer.state.global_step not in kills:
            kills.append(trainer.state.global_step)
            os.kill(self.vmm, signal.SIGKILL)
        return super()._step(**action)


trainer = trl_board.make_trainer(args, trl_board.board_rows(16), lambda: KilledBoard(args.url))
gradients = []


def note_gradients(_, inputs, embedded):
    """All of a rollout's gradient passes through the embeddings of its own tokens."""
    if embedded.requires_grad:
        step, texts = trainer.state.global_step, trainer.processing_class.batch_decode(inputs[0])
        embedded.register_hook(
            lambda rows: gradients.extend(
                (step, trl_board.LOST in text, row.abs().sum().item()) for text, row in zip(texts, rows, strict=True)
            )
        )


trainer.model.get_input_embeddings().register_forward_hook(note_gradients)
before = [weights.detach().clone() for weights in trainer.model.parameters()]
trainer.train()

assert kills == [0, 1], kills
for step in kills:
    lost = [size for at, is_lost, size in gradients if at == step and is_lost]
    others = [size for at, is_lost, size in gradients if at == step and not is_lost]
    print(f"step {step + 1}: the killed rollout's gradient is {lost}, and the others' {others}")
    assert lost == [0.0] and len(others) == trl_board.ROLLOUTS_PER_BATCH - 1 and max(others) > 0
assert any((old != new).any() for old, new in zip(before, trainer.model.parameters(), strict=True))
assert most_vms == trl_board.ROLLOUTS_PER_BATCH, most_vms
print("no killed rollout gave a gradient")

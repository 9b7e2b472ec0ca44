"""Make a tiny model that can call the tools of trl_board.py and trl_mix.py, to try them with no download and no GPU.

    python tiny_model.py FOLDER

It has Qwen3's architecture and chat template. It learns only the form of a call, so it plays at random.
"""

import random
import sys
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from trl.chat_template_utils import qwen3_chat_template
from trl_board import PROMPT, Board
from trl_mix import Calculator

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
TRAINING_STEPS, BATCH_SIZE = 250, 4


def call(tool: str, arguments: dict[str, Any], result: str) -> list[dict[str, Any]]:
    calls = [{"type": "function", "function": {"name": tool, "arguments": arguments}}]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": result}]


def made_up_board() -> str:
    cells = random.choices("XO..", k=9)
    return f"Board: {''.join(cells)} Free cells: {[cell for cell, mark in enumerate(cells) if mark == '.']}"


def made_up_chat(tokenizer: Any) -> str:
    """Return a chat as TRL builds one, in which only the first turn has the empty thought."""
    tool: Any
    if random.random() < 0.7:
        tool, prompt, turns = Board("").play, PROMPT + f"Board: {'.' * 9} Free cells: {list(range(9))}", []
        for _ in range(random.randint(1, 4)):
            result = random.choice([made_up_board(), "That is not a free cell. Choose from [1, 5]."])
            turns += call("play", {"cell": random.randrange(9)}, result)
    else:
        a, b = random.randrange(100), random.randrange(100)
        tool, prompt = Calculator("").run, f"Use run. Print {a} * {b}."
        turns = call("run", {"code": f"print({a} * {b})"}, f"{a * b}\n")
    chat = [{"role": "user", "content": prompt}, *turns, {"role": "assistant", "content": "Done."}]
    text: str = tokenizer.apply_chat_template(chat, tools=[tool], tokenize=False)
    thought, turn = "<think>\n\n</think>\n\n", "<|im_start|>assistant\n"
    return text.replace(thought, "").replace(turn, turn + thought, 1)


def wrap(inner: Any) -> Any:
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template=qwen3_chat_template
    )


def make_tokenizer() -> Any:
    inner = Tokenizer(models.BPE())
    # Long tokens keep the chats short, and digits stay apart.
    pieces = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False, use_regex=False)]
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(pieces), decoders.ByteLevel()
    untrained, alphabet = wrap(inner), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=12, show_progress=False
    )
    inner.train_from_iterator([made_up_chat(untrained) for _ in range(100)], trainer)
    inner.add_tokens(MARKUP)
    return wrap(inner)


def make_model(tokenizer: Any) -> Any:
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = Qwen3ForCausalLM(config)
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for _ in range(TRAINING_STEPS):
        batch = tokenizer([made_up_chat(tokenizer) for _ in range(BATCH_SIZE)], padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        model(input_ids=batch.input_ids, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return model


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)  # so small a model only waits for more
    random.seed(0)
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(sys.argv[1])
    make_model(tokenizer).save_pretrained(sys.argv[1])


if __name__ == "__main__":
    main()

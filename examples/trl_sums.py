"""An ordinary GRPO script for TRL: small sums, answered rightly and briefly.

`python trl_sums.py` trains with TRL. `mw run trl-sums.yaml` uses its data and rewards as they are.
"""

import random
import re

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

MAX_TOKENS = 10


def as_chat(row):
    return {
        "prompt": [
            {"role": "system", "content": "Answer with a number."},
            {"role": "user", "content": f"What is {row['a']} + {row['b']}?"},
        ],
        "answer": row["a"] + row["b"],
    }


sums = [{"a": a, "b": b} for a in range(10) for b in range(10)]
random.Random(0).shuffle(sums)
dataset = Dataset.from_list(sums).map(as_chat, remove_columns=["a", "b"])
dataset = dataset.train_test_split(test_size=32, shuffle=False)


def correct(completions, answer, **kwargs):
    """1 if the last number in the response is the answer."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(right)]) for found, right in zip(numbers, answer, strict=True)]


def brief(completion_ids, **kwargs):
    return [1 - len(ids) / MAX_TOKENS for ids in completion_ids]


config = GRPOConfig(
    output_dir="sums",
    max_steps=12,
    learning_rate=2e-5,
    per_device_train_batch_size=16,
    num_generations=8,
    max_completion_length=MAX_TOKENS,
    reward_weights=[1.0, 0.5],
    bf16=False,
)
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    reward_funcs=[correct, brief],
    args=config,
    train_dataset=dataset["train"],
    eval_dataset=dataset["test"],
)
trainer.train()

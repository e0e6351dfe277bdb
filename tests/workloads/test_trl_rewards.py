"""Reward functions for TRL and verl get here what they get there."""

import math
from contextlib import closing
from pathlib import Path

import pytest

from meshwright.engines.builtin.reward_arguments import FOR_TRL
from meshwright.workloads.rewards import RewardFunction
from meshwright.workloads.user_code import load_object

SCRIPT = Path(__file__).parents[2] / "examples/trl_sums.py"
FUNCTIONS = """
import asyncio, functools, os
import numpy as np

def sometimes(completions, response, log_metric, log_extra, **kwargs):
    log_metric("size", len(completions))
    log_extra("given", response)
    odd = {"none": None, "nan": np.nan, "inf": np.inf}
    return [odd.get(each, 1) for each in completions]

loops = set()

class Judge:
    async def __call__(self, completions, scale, trainer_state, **kwargs):
        loops.add(id(asyncio.get_running_loop()))
        if "die" in completions:
            os._exit(3)
        return np.array([len(loops) * scale + trainer_state.global_step] * len(completions))

both = [sometimes, functools.partial(Judge(), scale=10)]

def short(completions, **kwargs):
    return [1]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    if data_source == "plain":
        return 0.5
    return {"score": float(solution_str == ground_truth), "acc": True, "pred": "text"}
"""


def scores_of(tmp_path, name, samples, weights=None, **options):
    (tmp_path / "r.py").write_text(FUNCTIONS)
    with closing(RewardFunction(f"{tmp_path}/r.py:{name}", weights=weights)) as function:
        return function.score(samples, **options)


def test_weights_none_and_failures_of_batched_functions(tmp_path):
    responses = ["a", "none", "die", "b", "nan", "inf"]
    samples = [{"prompt": "p", "response": x, FOR_TRL: {"response": "gold"}} for x in responses]
    scores = scores_of(tmp_path, "both", samples, [2, 0.5], group_size=2, state={"global_step": 2})
    assert [None if math.isnan(x.reward) else x.reward for x in scores] == [
        8,
        6,
        None,
        None,
        6,
        None,
    ]
    assert [x.failure for x in scores[2:]] == [*["ended its process"] * 2, "", "returned inf"]
    assert scores[1].parts == {"sometimes": None, "Judge": 12}
    assert (scores[0].metrics, scores[0].extra) == ([("size", 2)], {"given": "gold"})
    assert (
        scores_of(tmp_path, "short", samples)[0].failure == "returned 1 rewards for 6 completions"
    )


def test_verls_compute_score_returns_a_number_or_a_dict(tmp_path):
    row = {"response": "4", "ground_truth": "4"}
    samples = [row | {"data_source": source} for source in ("plain", "math")]
    scores = scores_of(tmp_path, "compute_score", samples)
    assert [(x.reward, x.metrics) for x in scores] == [(0.5, []), (1, [("acc", 1)])]


def digit_model():
    """Return a random model that speaks mostly in digits, so that it is sometimes right."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    vocabulary = {word: n for n, word in enumerate([*"0123456789", "<end>", "word"])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="word"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=12, num_hidden_layers=1, eos_token_id=10, **shape)
    return LlamaForCausalLM(config), tokenizer


def test_real_trl_gives_equal_rewards_on_equal_completions(tmp_path):
    from trl import GRPOConfig, GRPOTrainer

    shipped = "trl.rewards:get_soft_overlong_punishment(10, soft_punish_cache=4)"
    functions = [*load_object(f"{SCRIPT}:reward_funcs"), load_object(shipped)]
    weights, seen = [1, 0.5, 0.25], {}

    class Recording(GRPOTrainer):
        def _calculate_rewards(self, rows, prompts, completions, ids):
            parts = super()._calculate_rewards(rows, prompts, completions, ids)
            seen.update(rows=rows, ids=ids, parts=parts.tolist())
            return parts

    model, tokenizer = digit_model()
    sizes = {"per_device_train_batch_size": 128, "num_generations": 8, "max_completion_length": 10}
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none"}
    config = GRPOConfig(
        tmp_path, max_steps=1, logging_steps=1, reward_weights=weights, **sizes, **quiet
    )
    data = load_object(f"{SCRIPT}:train_dataset")
    trainer = Recording(model, functions, config, data, processing_class=tokenizer)
    trainer.train()

    samples = [
        row | {"response": tokenizer.decode(ids, skip_special_tokens=True), "response_ids": ids}
        for row, ids in zip(seen["rows"], seen["ids"], strict=True)
    ]
    with closing(RewardFunction([f"{SCRIPT}:reward_funcs", shipped], weights=weights)) as function:
        scores = function.score(samples, 8)
    for score, theirs in zip(scores, seen["parts"], strict=True):
        assert list(score.parts.values()) == pytest.approx(theirs)
    assert list(scores[0].parts) == trainer.reward_func_names
    assert all(len(set(column)) > 1 for column in zip(*seen["parts"], strict=True))
    mean = sum(score.reward for score in scores) / len(scores)
    assert mean == pytest.approx(trainer.state.log_history[0]["reward"])

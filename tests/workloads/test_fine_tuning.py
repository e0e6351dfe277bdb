"""Which tokens of a chat are learned, packing, and data that is prepared once."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from workloads.ranks import TINY, at, run

from meshwright.engines.builtin.data_rows import RowReader
from meshwright.spec.catalogue import resolve_model
from meshwright.workloads.data.encoding import RowEncoder
from meshwright.workloads.data.order import pack
from meshwright.workloads.text import TextCodec

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def codec(template, **arguments):
    text = TextCodec(resolve_model(TINY), template_arguments=arguments)
    text.tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    text.tokenizer.add_special_tokens({"bos_token": "^", "eos_token": "$"})
    return text


def shown(text, row, version=2):
    """Return each of a row's sequences, with what is learned «like this»."""
    row = RowReader("sft", last_turn_only=version == 1).read(row)
    found = []
    for sequence in RowEncoder(text, version).fine_tuning(row, 10_000):
        runs = np.split(sequence, np.flatnonzero(np.diff(sequence < 0)) + 1)
        pieces = [text.tokenizer.decode(np.maximum(each, ~each).tolist()) for each in runs]
        found.append("".join(f"«{x}»" if n % 2 else x for n, x in enumerate(pieces)))
    return found


def test_every_assistant_turn_is_learned_in_one_sequence():
    (sequence,) = shown(codec("qwen2_5"), {"messages": chat("Q1", "A1", "Q2", "A2")})
    turn = "<|im_start|>user\nQ{0}<|im_end|>\n<|im_start|>assistant\n«A{0}<|im_end|>\n»"
    assert sequence.endswith(turn.format(1) + turn.format(2))


def test_a_turn_that_the_template_rewrites_later_gets_its_own_sequence():
    messages = chat("Q1", "<think>\nR1\n</think>\n\nA1", "Q2", "<think>\nR2\n</think>\n\nA2")
    first, second = shown(codec("qwen3"), {"messages": messages})
    assert first.endswith("assistant\n«<think>\nR1\n</think>\n\nA1<|im_end|>\n»")
    assert "R1" not in second and second.count("«") == 1
    assert second.endswith("assistant\n«<think>\nR2\n</think>\n\nA2<|im_end|>\n»")


@pytest.mark.parametrize(
    "template",
    ["llama3_1", "gemma3", "phi3", "mistral_nemo", "qwen3_5_think", "glm4moe", "smollm3"],
)
def test_real_templates_learn_each_answer_once_and_no_question(template):
    messages = [{"role": "system", "content": "S0"}, *chat("Q1", "A1", "Q2", "A2", "Q3", "A3")]
    sequences = shown(codec(template), {"messages": messages})
    learned = [part.partition("»")[0] for each in sequences for part in each.split("«")[1:]]
    assert [[x for x in (m["content"] for m in messages) if x in part] for part in learned] == [
        ["A1"],
        ["A2"],
        ["A3"],
    ]


def test_tool_calls_are_learned_and_their_results_are_not():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
    messages = [*chat("Q"), call, {"role": "tool", "content": "RESULT"}, chat("", "A")[1]]
    (sequence,) = shown(codec("qwen2_5"), {"messages": messages, "tools": json.dumps([TOOL])})
    context, called, answered = sequence.split("«")
    assert "Adds." in context and called.startswith('<tool_call>\n{"name": "add"')
    assert "RESULT" in called.partition("»")[2] and answered.startswith("A<|im_end|>")


def test_template_arguments_come_from_the_settings_and_the_row():
    text, closed = codec("qwen3", enable_thinking=False), "<think>\n\n</think>\n\n"
    assert text.decode(text.prompt("Q")).endswith(closed)
    own = {"chat_template_kwargs": {"enable_thinking": True}}
    assert text.decode(text.prompt("Q", own)).endswith("assistant\n")
    assert shown(text, {"messages": chat("Q", "A")})[0].endswith(f"{closed}«A<|im_end|>\n»")
    assert codec("qwen3", enable_thinkng=False).unused_arguments() == ["enable_thinkng"]


def test_version_1_learns_the_last_message_without_the_rows_tools():
    row = {"messages": chat("Q1", "A1", "Q2", "A2"), "tools": [TOOL]}
    (sequence,) = shown(codec("qwen2_5"), row, version=1)
    assert sequence.partition("«")[2] == "A2<|im_end|>\n»" and "Adds." not in sequence


def test_packs_hold_every_row_once_and_are_nearly_full():
    chance = np.random.default_rng(0)
    for count in (1, 7, 5000):
        lengths = chance.integers(2, 200, count)
        packs = list(pack(lengths, 512))
        assert sorted(row for each in packs for row in each) == list(range(count))
        assert max(lengths[each].sum() for each in packs) <= 512
        assert len(packs) <= lengths.sum() / 512 * 1.01 + 2


def test_packed_rows_give_the_unpacked_loss_in_any_layout(tmp_path):
    chance = random.Random(0)
    # One row of each length fills a pack exactly.
    rows = [
        {
            "prompt": "".join(chance.choices("abc", k=2)),
            "response": "".join(chance.choices("xyz", k=n)),
        }
        for n in (3, 4, 19) * 4
    ]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def train(name, place, batch, steps=3, **plan):
        settings = {"data": "d.jsonl", "steps": steps, "lr": 1e-2, "eps": 1e-5}
        batch = {"global_batch": batch, "seq_len": 32}
        return run(tmp_path / name, "train", place, settings, flow="sft", batch=batch, **plan)

    single = train("single", at(micro_batch=1), 12)
    assert "12 sequences of 11 tokens on average, and the plan assumes 32" in single.output()
    packed = train("packed", at(dp=2, micro_batch=2), 4, steps=2, packing=True)
    assert "12 sequences in 4 packs, which are 100% full" in packed.output()
    assert packed.figures("loss") == pytest.approx(single.figures("loss")[:2], abs=2e-6)
    assert packed.figures("tokens") == [128, 128]

    (prepared,) = (tmp_path / "packed" / "checkpoints" / "data").iterdir()
    written = (prepared / "sequences.values").stat().st_mtime_ns
    resumed = train("packed", at(micro_batch=4), 4, packing=True)
    assert resumed.figures("loss") == pytest.approx(single.figures("loss")[2:], abs=2e-6)
    assert (prepared / "sequences.values").stat().st_mtime_ns == written

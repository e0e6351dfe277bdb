import ast
import textwrap

import pytest

from meshwright.readers.python_functions import read_signatures
from meshwright.readers.training_script import without_training

# Nothing that this leaves undefined may run: there is no such package, model or trainer.
SCRIPT = """
import random
import wandb
from trl import GRPOConfig, GRPOTrainer
from unsloth import FastLanguageModel

wandb.init(project="sums")
model, tokenizer = FastLanguageModel.from_pretrained("a/b")
model.print_trainable_parameters()
random.seed(3)
train = [random.random() for _ in range(3)]
test = [random.random() for _ in range(3)]
TABLE = {}

def fill():
    TABLE["bonus"] = 10

fill()

def score(completions, model="x", **kwargs):
    return [helper(each) + TABLE["bonus"] for each in completions]

def helper(text):
    return len(text)

config = GRPOConfig(bf16=True)
trainer = GRPOTrainer(
    model, [score, lambda completions, **_: [0]], config, train_dataset=train, eval_dataset=test
)
trainer.train()
raise SystemExit("ran to the end")
"""
HEAD, TAIL = SCRIPT.split("wandb.init")
INDENTED = textwrap.indent("wandb.init" + TAIL, "    ")
FORMS = {
    "bare": SCRIPT,
    "guarded": f"{HEAD}if __name__ == '__main__':\n{INDENTED}",
    "main": f"{HEAD}def main():\n{INDENTED}\nmain()",
    "guarded main": f"{HEAD}def main():\n{INDENTED}\nif __name__ == '__main__':\n    main()",
    "subclass": SCRIPT.replace("GRPOTrainer(\n    model, ", "Mine(model, reward_funcs=").replace(
        " config,", ""
    ),
}


def load(source, name):
    names = {"__name__": "script"}
    exec(compile(without_training(ast.parse(source), [name]), "script.py", "exec"), names)
    return names[name]


@pytest.mark.parametrize("source", FORMS.values(), ids=FORMS)
def test_a_script_gives_its_rewards_and_data_without_training(source):
    assert load(source, "score")(["abc"]) == [13]
    assert [each(["a"]) for each in load(source, "reward_funcs")] == [[11], [0]]
    train, test = load(source, "train_dataset"), load(source, "eval_dataset")
    assert train == load(source, "train")
    # Both draw from one generator, so leaving the first out would make the second its copy.
    assert not set(train) & set(test)


def test_what_a_reward_needs_is_loaded_even_if_it_is_a_model():
    source = """
class AutoModel:
    from_pretrained = staticmethod(len)
judge = AutoModel.from_pretrained("four")
policy = AutoModel.from_pretrained(None)
def score(completions):
    return judge
GRPOTrainer(policy, score).train()
"""
    assert load(source, "score")([]) == 4


def test_a_file_that_builds_no_trainer_is_left_whole():
    module = ast.parse("import torch\nrows = load_dataset('x')\ndef score(response): ...")
    assert without_training(module, ["score"]) is module


def test_signatures_are_followed_through_lists_and_imports(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/__init__.py").write_text("if TYPE_CHECKING:\n    from .inner import f")
    (tmp_path / "lib/inner.py").write_text("async def f(completions, solution, *, a, b=1): ...")
    script = tmp_path / "script.py"
    script.write_text(
        "from lib import f as g\n@wrap\ndef hidden(x): ...\n"
        "GRPOTrainer(reward_funcs=[g, hidden, lambda y, z=0, **k: 0])"
    )
    found = read_signatures(script, "reward_funcs", [str(tmp_path)])
    assert [(each.required, each.takes_any) for each in found] == [
        (["completions", "solution", "a"], False),
        (["y"], True),
    ]

"""Files as people type, paste and export them give the right value, or a message with the cause."""

import json
from pathlib import Path

import pytest

from meshwright import find_device
from meshwright.base.errors import InputError
from meshwright.engines.builtin.data_rows import RowReader
from meshwright.experiments.calibration.run_table import read_run_table
from meshwright.measure.logged_lengths import logged_lengths
from meshwright.recipe.parse import read_layer
from meshwright.report.gating import load_baseline


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, text):
    Path(name).write_text(text, "utf-8")
    return Path(name)


@pytest.mark.parametrize(
    "text",
    [
        "1.000000000000000000e+02\n2.000000000000000000e+02\n1.200000000000000000e+03\n",
        '"100",\n"200",\n"1,200",\n',
        "# March\n100\n\n200\n1 200\n",
        "Lengths of March\n\nlength\n100\n200\n1200\n",
        ",prompt_len,response_len\n0,7,100\n1,8,200\n2,9,1200\n",
        "[\n  100.0,\n  2e2,\n  1200\n]\n",
    ],
)
def test_lengths_as_numpy_pandas_and_spreadsheets_save_them(text):
    assert logged_lengths(saved("lengths.csv", text))["mean_response_len"] == 500


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\t100\n2\t200\n", ":1: this is no length"),
        ("100\n#DIV/0!\n200\n", ":2: this is no length"),
        ("[100, null]", "item 2, None, is no length"),
        ("length,tokens\n100,7\n", ":1: both length and tokens"),
    ],
)
def test_what_is_no_length_is_named(text, message):
    with pytest.raises(InputError, match=message):
        logged_lengths(saved("lengths.txt", text))


RL_RUNS = "flow,model,gpus,prompts,gpu_memory_utilization\ngrpo,qwen3-4b,8,64,0.6\n"


def test_a_table_of_runs_may_be_markdown_and_hold_percentages():
    pasted = """\
| flow | model    | gpus | prompts | gpu_memory_utilization |
|------|:---------|-----:|--------:|-----------------------:|
| grpo | qwen3-4b |    8 |      64 |                    60% |
"""
    clean = read_run_table(saved("a.csv", RL_RUNS)).rl_runs
    assert read_run_table(saved("b.md", pasted)).rl_runs == clean
    assert read_run_table(saved("c.csv", RL_RUNS.replace("0.6", "0.5"))).rl_runs != clean


def test_a_misspelt_column_of_rl_runs_is_refused():
    with pytest.raises(InputError, match="Did you mean 'gpu_memory_utilization'"):
        read_run_table(saved("runs.csv", RL_RUNS.replace("utilization", "utilisation")))


@pytest.mark.parametrize(
    ("role", "text", "names"),
    [("role", "content", ("User", " ASSISTANT")), ("from", "value", ("Human", "GPT"))],
)
def test_a_chats_roles_may_have_capitals(role, text, names):
    row = RowReader("sft").read({"messages": [{role: name, text: "Hi"} for name in names]})
    assert [turn["role"] for turn in row["prompt"] + row["response"]] == ["user", "assistant"]


def test_a_typed_baseline_may_have_a_note_but_no_misspelt_figure():
    typed = json.dumps({"note": "March", "mean_step_s": 1.5, "peak_bytes": 10**9})
    assert load_baseline(saved("a.json", typed)).summary.mean_step_s == 1.5
    with pytest.raises(InputError, match="Did you mean 'mean_step_s'"):
        load_baseline(saved("b.json", typed.replace("step_s", "step")))


def test_settings_indented_with_no_break_spaces_are_refused():
    with pytest.raises(InputError, match=":2: the key stage has a no-break space"):
        read_layer(saved("ds.yaml", "zero_optimization:\n\xa0\xa0stage: 3\n"))


def test_a_device_file_names_the_slip_in_its_yaml():
    with pytest.raises(InputError, match="plain space after each key"):
        find_device(str(saved("card.yaml", "base: h100\nmemory_gib:94\nwatts: 400\n")))

"""Files as people type, paste and export them give the right value, or a message with the cause."""

import json
from pathlib import Path

import pytest

from meshwright import find_device, read_job
from meshwright.base.errors import InputError
from meshwright.base.rundir import RunDir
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


@pytest.mark.parametrize("name", ["Caf\u00e9", "Cafe\u0301"])
def test_an_accent_may_be_a_character_of_its_own(name):
    assert find_device(str(saved("card.yaml", f"base: h100\nname: {name}\n"))).name == "Caf\u00e9"
    assert RunDir.fresh(f"{name}s").id.startswith("Cafes-")


def test_an_unknown_word_is_placed_in_the_file_that_has_it(mw):
    saved("site.yaml", "cluster:\n  account: lab\n  backend: slurn\n")
    saved("job.yaml", "cluster: {nodes: 1}\nroles: {main: {run: [env], gpus: 0}}\n")
    assert "site.yaml:3" in mw("run", "job.yaml", "--site", "site.yaml", "--dry-run").stderr
    with pytest.raises(InputError, match=r"plan.yaml:2: unknown flow 'stf'"):
        read_job(saved("plan.yaml", "model: llama-3-8b\nflow: stf\ncluster: {device: h100}\n"))


TRAINER = "train.py --model_name_or_path Qwen/Qwen3-4B --per_device_train_batch_size 2"
ACCELERATE = f"accelerate launch --config_file part.yaml {TRAINER}"
DEEPSPEED = f"deepspeed --num_gpus 8 {TRAINER} --deepspeed part.json"
HOSTS = f"deepspeed --hostfile part.txt {TRAINER}"
FSDP = "distributed_type: FSDP\nnum_processes: 8\nfsdp_config:\n"
FACTORY = "model_name_or_path: Qwen/Qwen3-4B\nstage: sft\ntemplate: qwen3\ncutoff_len: 2048\n"
VERL = "actor_rollout_ref:\n  model:\n    path: Qwen/Qwen3-4B\nalgorithm:\n"


def job_with(command, part):
    """Return the job of a script that names the file `part`, or without one, of that config."""
    path = saved(next((word for word in command.split() if "part." in word), "job.yaml"), part)
    return read_job(saved("job.sh", command) if command else path, env={})


@pytest.mark.parametrize(
    ("command", "part", "facts"),
    [
        (ACCELERATE, "num_processes: 8\nmixed_precision: FP16\n", {"dtype": "fp16"}),
        (ACCELERATE, FSDP + '  fsdp_activation_checkpointing: "false"', {"recompute": "none"}),
        (HOSTS, "a slots=8\n  b slots=8 \n\n  # c slots=8\n", {"gpus": 16}),
        ("", FACTORY + "finetuning_type: LoRA\nlora_rank: 16\n", {"lora_rank": 16}),
        ("", VERL + "  adv_estimator: GAE\n", {"flow": "ppo"}),
        ("", VERL + "  adv_estimator: grpo\nimage:\n  'my_image:1'\n", {"flow": "grpo"}),
    ],
)
def test_a_job_is_read_as_it_was_meant(command, part, facts):
    assert job_with(command, part).read.items() >= facts.items()


@pytest.mark.parametrize(
    ("command", "part", "message"),
    [
        (ACCELERATE, "distributed_type: DEEPSPED\n", r"(?s)part.yaml:1: .*mean 'DEEPSPEED'"),
        (ACCELERATE, FSDP + "  fsdp_sharding_strategy: SHARD_GRAD\n", "mean 'SHARD_GRAD_OP'"),
        (ACCELERATE, FSDP + "\xa0\xa0fsdp_offload_params: true\n", r"yaml:4: .* no-break space"),
        (DEEPSPEED, '{"bf16":\n {"enabled": True}}', r"(?s)part.json:2: .*Write true"),
        (HOSTS, "# a slots=8\n", "part.txt: DeepSpeed refuses a hostfile without hosts"),
        (HOSTS, "a slots=8\nb slots = 8\n", "part.txt:2: DeepSpeed cannot read this line"),
        ("", VERL + "  adv_estimator:grpo\n", r"job.yaml:5: .* below algorithm for text"),
        ("", VERL + "  adv_estimator:\xa0grpo\n", r"job.yaml:5: .* below algorithm for text"),
        ("", FACTORY.replace("stage: ", "stage:\xa0"), "holds a no-break space"),
        (
            f"torchrun {TRAINER} \\\n --bf16 \u2013deepspeed a.json",
            "",
            r"(?s):2: .*Type --deepspeed",
        ),
        (f"cat >a <<END\n1\nEND \ntorchrun {TRAINER}", "", "job.sh:3: .*END has spaces beside it"),
        ("torchrun train.py \\ \n --model_name_or_path a", "", "does the line before lack"),
    ],
)
def test_a_slip_in_a_job_is_named(command, part, message):
    with pytest.raises(InputError, match=message):
        job_with(command, part)


@pytest.mark.parametrize(
    ("part", "note"),
    [
        (VERL + "  adv_estimator: masked_gae\n", "priced as GRPO, without a critic"),
        (FACTORY + "finetuning_type: svd\n", "priced as training every parameter"),
        (FACTORY + "optim: adafactor\n", "priced as AdamW"),
    ],
)
def test_a_word_that_has_no_price_of_its_own_is_listed_as_assumed(part, note):
    assert note in " ".join(job_with("", part).assumed.values())

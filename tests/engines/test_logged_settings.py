"""The settings that each engine prints into its log, in formats written from their sources."""

import gzip
import json
import pprint

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshwright.engines.reading.logs import read_logged_settings
from meshwright.measure.metrics import Summary
from meshwright.readers.printed_values import flat_values, typed
from meshwright.report.load import load_report
from meshwright.runs.logged_device import logged_device
from meshwright.spec.catalogue import resolve_model

RAY = "\x1b[36m(TaskRunner pid=7, ip=192.0.2.1)\x1b[0m "
VERL = {
    "actor_rollout_ref": {
        "actor": {"lr": 1e-06, "load": ["model", "optimizer" * 5, "extra" * 5], "none": {}},
        "model": {"path": "Qwen/Qwen3-8B", "template": "a {long} 'text', with: [marks]\n" * 9},
        "rollout": {"n": 5, "tensor_model_parallel_size": 2, "val_kwargs": {"n": 1}},
    },
    "data": {"train_batch_size": 64, "shuffle": True, "seed": None},
    "trainer": {"nnodes": 1, "wandb_api_key": "0123456789abcdef0123456789abcdef"},
}


def flat(tree, prefix=""):
    found = {}
    for key, value in tree.items():
        found |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return found


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        (tmp_path / "job.log").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_logged_settings(tmp_path / "job.log")

    return read_text


def values(logged):
    return {name: setting.value for name, setting in logged.settings.items()}


SCALARS = st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.floats(-1e9, 1e9)
SCALARS |= st.text("ab '\"\\{}[](),:=<>\n", max_size=90)
KEYS = st.text("abc_", min_size=1, max_size=12)
TREES = st.recursive(
    SCALARS | st.lists(SCALARS, max_size=4),
    lambda inner: st.dictionaries(KEYS, inner),
    max_leaves=15,
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(KEYS, TREES, max_size=5), st.sampled_from([20, 80, 10_000, "json"]))
def test_what_python_prints_reads_back(tree, width):
    text = json.dumps(tree, indent=2) if width == "json" else pprint.pformat(tree, width=width)
    first, *later = enumerate(text.split("\n"), 1)
    assert {name: value for name, value, _ in flat_values(first, later)} == flat(tree)


@pytest.mark.parametrize("prefix", ["", RAY, " 0: ", "[rank0]:", "[train.0] ", "3: " + RAY])
def test_verls_config_among_other_lines(read, prefix):
    lines = ["starting"]
    for line in pprint.pformat(VERL).split("\n"):
        lines += [prefix + line, prefix + "WARNING: a } ) 'x': 1", "(Worker pid=9)      'n': 77,"]
    lines[4:5] = [lines[4] + "\x1b[32m [repeated 7x across cluster]\x1b[0m"]
    text = "\n".join(lines)
    for data in (text, "\ufeff" + text.replace("\n", "\r\n"), gzip.compress(text.encode())[:-4]):
        logged = read(data)
        found, expected = values(logged), flat(VERL)
        assert found.pop("trainer.wandb_api_key") != expected.pop("trainer.wandb_api_key")
        assert (logged.engine, found) == ("verl", expected)
        assert "'n': 5" in lines[logged.settings["actor_rollout_ref.rollout.n"].line - 1]


def test_a_lost_line_moves_no_other_setting(read):
    lines, whole = pprint.pformat(VERL).split("\n"), flat(VERL)
    for lost in range(1, len(lines)):
        found = values(read("\n".join(lines[:lost] + lines[lost + 1 :])))
        numbers = {name: value for name, value in found.items() if isinstance(value, int | float)}
        assert numbers.items() <= {k: v for k, v in whole.items() if k in numbers}.items(), lost


def test_nothing_is_evaluated(read, tmp_path):
    call = f"__import__('os').mkdir('{tmp_path}/made')"
    config = f"{{'actor_rollout_ref': {{'a': {call}}}}}\n"
    assert read(f"{config}+ python x.py --a $(mkdir {tmp_path}/made)\n").reading.commands
    assert not (tmp_path / "made").exists()
    assert typed("[" * 500 + "]" * 500) is None


@pytest.mark.parametrize(
    "printed",
    [
        "{'cluster': {'num_nodes': 2},\n 'policy': {'model_name': 'a/b'}}",
        "MasterConfig(policy={'model_name': 'a/b'}, cluster=ClusterConfig(num_nodes=2))",
    ],
)
def test_nemo_rl(read, printed):
    logged = read(f"Applied CLI overrides\nFinal config:\n{printed}\nUsing log directory\n")
    assert logged.engine == "nemo-rl"
    assert values(logged) == {"cluster.num_nodes": 2, "policy.model_name": "a/b"}


def dump(**arguments):
    lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in arguments.items()]
    return "\n".join(["---- arguments ----", *lines, "--- end of arguments ---\n"])


def test_megatrons_and_slimes_arguments(read):
    given = {"num_layers": 4, "add_bias_linear": False, "world_size": 16, "lr": 3e-05}
    given |= {"params_dtype": "torch.bfloat16", "data_path": ["a", "b"], "load": None, "x": ""}
    after = " > padded vocab (size: 50257) with 47 dummy tokens (new size: 50304)\n"
    after += "[INFO] [config.py:1:print]   world_size ................... 2\n"
    logged = read(dump(**given) + after)
    assert values(logged) == given | {"padded_vocab_size": 50304}
    assert (logged.engine, logged.gpus.value, logged.gpus.line) == ("megatron", 16, 4)
    assert read(dump(num_layers=4, rollout_batch_size=8)).engine == "slime"


def test_maxtext(read):
    logged = read(
        "I0101 1 pyconfig.py:1] Config param per_device_batch_size: 2.0\n"
        "Config param mesh_axes: ['data', 'fsdp']\nConfig param run_name: \n"
        "Num_devices: 8, shape (1, 8)"
    )
    expected = {"per_device_batch_size": 2.0, "mesh_axes": ["data", "fsdp"], "run_name": ""}
    assert (logged.engine, values(logged), logged.gpus.value) == ("maxtext", expected, 8)


@pytest.mark.parametrize(
    "mesh",
    [
        "2-D device mesh with ['dp_shard', 'tp'], [8, 2]",
        "device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=8, cp=1, tp=2, ep=1",
    ],
)
def test_torchtitan(read, mesh):
    said = (
        f"Building {mesh}",
        "Building llama3 8B with TransformerModelArgs(dim=4096)",
        "CUDA capacity: NVIDIA A100-SXM4-40GB with 39.39GiB memory",
        "Trainer is initialized with local batch size 2, global batch size 16, "
        "sequence length 8192",
        "Training starts at step 1",
    )
    logged = read("".join(f"[rank0]:[titan] 2026-01-01 - root - INFO - {each}\n" for each in said))
    expected = {
        "model.flavor": "8B",
        "training.seq_len": 8192,
        "activation_checkpoint.mode": "none",
    }
    assert values(logged).items() >= {**expected, "parallelism.tensor_parallel_degree": 2}.items()
    assert (logged.gpus.value, logged_device(logged, Summary(), None)[0].name) == (16, "a100-40gb")


def test_the_trainer(read):
    logged = read(
        "Training/evaluation parameters SFTConfig(\n_n_gpu=1,\nbf16=True,\noutput_dir=/a,b,\n"
        "fsdp=[<FSDPOption.FULL_SHARD: 'full_shard'>],\n)\nlater=1,\n"
        "loading configuration file config.json from cache at "
        "/c/models--Qwen--Qwen3-8B/s/config.json\n"
        'Model config Qwen3Config {\n  "hidden_size": 4096\n}\n'
        "  Instantaneous batch size per device = 8\n  Total train batch size (w. all) = 1,024\n"
        "  Gradient Accumulation steps = 16\n"
    )
    found = values(logged)
    assert (found["fsdp"], found["output_dir"], "later" in found) == (["full_shard"], "/a,b", False)
    assert (found["model_name_or_path"], logged.gpus.value) == ("Qwen/Qwen3-8B", 8)
    assert logged.model_config == {"hidden_size": 4096}


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("+ ray stop\n+ python3 -m verl.main 'a.b=[\"x\"]' data.size=64\n", 2),
        ("Running entrypoint for job raysubmit_1: python3 -m verl.main data.size=64\n", 1),
        ("```\nSIZE=64 #usual\n\npython3 -m verl.main \\\n  a=$UNSET \\\n  data.size=$SIZE\n", 2),
    ],
)
def test_an_echoed_command(read, text, line):
    [command] = read(text + "python is slow today\n").reading.commands
    size = command.get("data.size")
    assert (command.program, size.value, size.line) == ("verl.main", "64", line)


def test_areal_saves_its_config_beside_its_log(read, tmp_path):
    text = "INFO: Epoch 1/2 Step 1/29 Train step 1/58 done.\n"
    assert read(text) is None
    (tmp_path / "config.yaml").write_text("gconfig: {n_samples: 4}\n")
    assert read(text).reading.entry_config.get("gconfig.n_samples").value == 4


def test_a_report_takes_the_batch_from_the_settings(read, tmp_path):
    read(pprint.pformat(VERL) + "\nstep:1 - timing_s/gen:1.0 - timing_s/step:2.0\n")
    report = load_report(tmp_path / "job.log")
    assert (report.summary.global_batch, report.settings["trainer.nnodes"]) == (320, "1")


@pytest.mark.parametrize(("mfu", "name"), [(0.2, "h100"), (0.63, "a100-80gb"), (0.35, None)])
def test_verls_mfu_gives_its_device_away(mfu, name):
    summary = Summary(
        "verl",
        mean_step_s=100,
        tokens_per_gpu_s=2000,
        engine_mfu=mfu,
        phases={"train_s": 50},
        lengths={"mean_response_len": 500},
    )
    found = logged_device(None, summary, resolve_model("qwen3-8b"))
    assert (found and found[0].name) == name

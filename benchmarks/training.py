"""A step of the train engine beside a bare FSDP2 loop: same model, batch, ranks and kernels.

python benchmarks/training.py [--model HuggingFaceTB/SmolLM2-135M-Instruct]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

WARM_UP = 2
SHAPE = {"layers": 4, "hidden": 256, "heads": 4, "kv_heads": 2, "vocab": 4096}


def time_ours(args, folder):
    layout = {"dp": args.ranks, "zero": 3, "micro_batch": args.micro_batch, "recompute": "none"}
    settings = {"steps": args.steps + WARM_UP}
    recipe = {
        "model": args.model or SHAPE,
        "cluster": {"device": "cpu"},
        "batch": {"global_batch": args.ranks * args.micro_batch, "seq_len": args.seq_len},
        "roles": {
            "train": {"engine": "train", "gpus": args.ranks, "layout": layout, "settings": settings}
        },
    }
    return median(step["step_s"] for step in run_recipe(recipe, folder)[WARM_UP:])


def run_recipe(recipe, folder, *overrides):
    """Run a recipe through `mw run`, and return the step lines of its first rank."""
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    command = [sys.executable, "-m", "meshwright", "run", "recipe.yaml", *overrides]
    run = Path(json.loads(output_of([*command, "--out", "runs", "--json"], folder))["run_dir"])
    lines = next(run.glob("attempts/1/logs/*.0.log")).read_text().splitlines()
    return [json.loads(line.partition(" ")[2]) for line in lines if line.startswith("[meshwright]")]


def output_of(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def time_bare(args, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={args.ranks}"]
    command = [*launcher, "--master-addr=127.0.0.1", Path(__file__).absolute(), *sys.argv[1:]]
    return float(output_of([*command, "--be-bare"], folder).splitlines()[-1])


def be_bare(args):
    import torch
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    from meshwright.spec.catalogue import resolve_model
    from meshwright.spec.hf_config import config_from_model
    from meshwright.workloads import linear

    torch.distributed.init_process_group("gloo")
    mesh = torch.distributed.init_device_mesh("cpu", (args.ranks,))
    config = AutoConfig.for_model(**config_from_model(resolve_model(args.model or SHAPE)))
    model = AutoModelForCausalLM.from_config(config)
    if args.same_kernels:
        linear.use_in(model)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    times = []
    for _ in range(args.steps + WARM_UP):
        started = time.perf_counter()
        tokens = torch.randint(config.vocab_size, (args.micro_batch, args.seq_len))
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - started)
    if torch.distributed.get_rank() == 0:
        print(median(times[WARM_UP:]))
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", help=f"a Llama-like model; by default {SHAPE}")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3, help="the best of each side counts")
    parser.add_argument(
        "--same-kernels",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="lend the bare loop our oneDNN linear layers",
    )
    parser.add_argument("--be-bare", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.be_bare:
        return be_bare(args)
    with tempfile.TemporaryDirectory() as name:
        sides = (time_ours, time_bare)
        rounds = [[side(args, Path(name)) for side in sides] for _ in range(args.rounds)]
    ours_s, bare_s = map(min, zip(*rounds, strict=True))
    print(f"meshwright {ours_s:.3f} s a step, bare FSDP2 {bare_s:.3f} s: {ours_s / bare_s:.2f}x")


if __name__ == "__main__":
    main()

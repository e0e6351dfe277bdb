"""A GRPO iteration of the rl engine beside TRL's GRPOTrainer, and the time of PKPO.

Both get the same model, prompts, batch and exact lengths, in fp32, and one process with one
thread. TRL runs without its default recomputation, which would only slow it here. Each is timed by
the CPU time of its process, so that other work on the machine matters less.

    python benchmarks/rl.py --trl-python PATH_OF_A_PYTHON_WITH_TRL
"""

import argparse
import json
import os
import sys
import tempfile
import time
import timeit
from itertools import pairwise
from pathlib import Path
from statistics import median

from training import output_of, run_recipe

from meshwright.spec.plan_file import load_plan

WARM_UP = 1
ON_CPU_TIME = (
    "import runpy, time; time.perf_counter = time.process_time; "
    "runpy.run_module('meshwright.workloads.rl', run_name='__main__')"
)


def prompts(args):
    """Distinct prompts of about `prompt_words` tokens, before the chat template."""
    count = args.prompts * (args.steps + WARM_UP)
    return [f"{chr(65 + n % 26)}{' and' * args.prompt_words}" for n in range(count)]


def time_ours(args, folder, *overrides, ranks=1):
    rows = (json.dumps({"prompt": prompt}) for prompt in prompts(args))
    (folder / "prompts.jsonl").write_text("\n".join(rows))
    (folder / "task.py").write_text("def reward(response):\n    return len(response)\n")
    settings = {"prompts": "prompts.jsonl", "reward": "task.py:reward", "ignore_eos": True}
    settings |= {"steps": args.steps + WARM_UP, "save": False, "chat_template": args.chat}
    sequences = args.prompts * args.samples
    pins = {
        "actor_generate": {"dp": ranks, "micro_batch": sequences // ranks},
        "actor_train": {"dp": ranks, "micro_batch": args.micro_batch or sequences // ranks},
    }
    recipe = {
        "model": args.model,
        "cluster": {"device": "cpu"},
        "batch": {
            "global_batch": args.prompts,
            "samples_per_prompt": args.samples,
            "prompt_len": args.prompt_words + 40,
            "response_len": args.response_len,
        },
        "plan": {"pins": {call: pin | {"recompute": "none"} for call, pin in pins.items()}},
        "roles": {"rl": {"engine": "rl", "gpus": ranks, "settings": settings}},
    }
    if not args.predict:
        recipe["roles"]["rl"]["run"] = [sys.executable, "-c", ON_CPU_TIME]
    steps = run_recipe(recipe, folder, *overrides)
    return median(step["step_s"] for step in steps[WARM_UP:]), steps[-1]["tokens"]


def check_prediction(args, folder):
    """Calibrate on one two-rank run, then predict it again and two others."""
    time_ours(args, folder, ranks=2)
    calibrate = [sys.executable, "-m", "meshwright", "calibrate", "--out", "profile.json"]
    output_of([*calibrate, *(folder / "runs").iterdir()], folder)
    for change in ({}, {"prompts": 2 * args.prompts}, {"response_len": 2 * args.response_len}):
        other = argparse.Namespace(**vars(args) | change)
        measured_s, _ = time_ours(other, folder, "profile=profile.json", ranks=2)
        plan = max(folder.glob("runs/*/plan.json"), key=lambda path: path.stat().st_mtime)
        predicted_s = load_plan(plan).iteration_s
        print(
            f"{change or 'the same job'}: predicted {predicted_s:.2f} s, measured "
            f"{measured_s:.2f} s, {predicted_s / measured_s - 1:+.0%}",
            flush=True,
        )


def be_trl(args):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.process_time())

    sequences = args.prompts * args.samples
    micro_batch = args.micro_batch or sequences
    config = GRPOConfig(
        output_dir="trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=sequences // micro_batch,
        num_generations=args.samples,
        max_completion_length=args.response_len,
        generation_kwargs={"min_new_tokens": args.response_len},
        max_steps=args.steps + WARM_UP,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [[{"role": "user", "content": text}] if args.chat else text for text in prompts(args)]
    trainer = GRPOTrainer(
        args.model,
        lambda completions, **_: [float(len(str(text))) for text in completions],
        config,
        Dataset.from_dict({"prompt": rows}),
        callbacks=[Clock()],
    )
    if args.same_kernels:
        from meshwright.workloads import linear

        linear.use_in(trainer.model)
    trainer.train()
    step_s = median(end - start for start, end in pairwise(ends[WARM_UP - 1 :]))
    print(json.dumps([step_s, trainer.state.num_input_tokens_seen // len(ends)]))


def time_pkpo():
    import numpy as np

    from meshwright.workloads.advantages import pkpo

    rewards = np.random.default_rng(0).normal(size=1024)
    for estimator in ("s", "sloo", "sloo_minus_one"):
        seconds = min(timeit.repeat(lambda e=estimator: pkpo(rewards, 512, e), number=1, repeat=50))
        print(f"pkpo, 1,024 samples, k 512, {estimator}: {seconds * 1000:.3f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--trl-python", type=os.path.abspath, help="without it, only our side is timed"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--prompt-words", type=int, default=8)
    parser.add_argument("--response-len", type=int, default=16)
    parser.add_argument("--micro-batch", type=int, help="sequences in a training pass, if not all")
    parser.add_argument("--chat", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--same-kernels", action="store_true", help="lend TRL our oneDNN linear layers"
    )
    parser.add_argument("--predict", action="store_true", help="check a calibrated plan instead")
    parser.add_argument("--be-trl", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.be_trl:
        return be_trl(args)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    time_pkpo()
    with tempfile.TemporaryDirectory() as folder:
        if args.predict:
            return check_prediction(args, Path(folder))
        ours_s, tokens = time_ours(args, Path(folder))
        print(f"meshwright: {ours_s:.2f} s an iteration of {tokens} tokens", flush=True)
        if args.trl_python:
            command = [args.trl_python, Path(__file__).absolute(), *sys.argv[1:], "--be-trl"]
            trl_s, tokens = json.loads(output_of(command, folder).splitlines()[-1])
            print(f"TRL: {trl_s:.2f} s an iteration of {tokens} tokens, {trl_s / ours_s:.2f}x ours")


if __name__ == "__main__":
    main()

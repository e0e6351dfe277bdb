"""Rerun every benchmark that the docs quote, one after another. Give it a quiet machine.

Published measurements and third parties' code are not part of the repository. A benchmark that
needs some is skipped, or leaves out its peer, unless you name them.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent


def commands(options):
    """Return each benchmark's script and arguments, or the flag without which it cannot run."""
    data = options.data
    planner = ["--tables", data / "tables"] if data else []
    planner += ["--scorer", options.scorer] if options.scorer else []
    accuracy = data and [
        *("fit_constants.py", data / "runs.csv", "--untimed", "nanotron"),
        *("--peer", f"Calculon={data / 'runs-by-calculon.csv'}"),
        *("--peer", f"llm-analysis={data / 'runs-by-llm-analysis.csv'}"),
    ]
    generation = data and [
        *("generation.py", data / "generate-runs.csv", data / "runs.csv"),
        *("--dated", "argonne_bench"),
        *("--unfitted", "dstack_2024", "--peer", data / "generate-runs-by-aiconfigurator.csv"),
    ]
    rollouts = data and ["rollout_formula.py", data / "response-lengths.json"]
    trl = ["--trl-python", options.trl_python] if options.trl_python else []
    problems = options.kernelbench
    return {
        "planner": ["planner.py", *planner],
        "accuracy": accuracy or "--data",
        "generation": generation or "--data",
        "rollout-formula": rollouts or "--data",
        "rl-accuracy": ["fit_rl_constants.py", data / "rl-runs.csv"] if data else "--data",
        "megatron-pins": ["megatron_pins.py", data / "runs.csv"] if data else "--data",
        "estimates": ["estimates.py", *([data / "runs.csv"] if data else [])],
        "memory": ["memory.py"],
        "memory-options": ["memory_options.py"],
        "models": ["models.py", *(["--configs", data / "configs"] if data else [])],
        "scaling": ["scaling.py"],
        "recipes": ["recipes.py"],
        "readers": ["readers.py"],
        "advice": ["advice.py", *(["--jobs", data / "jobs"] if data else [])],
        "launch": ["launch.py"],
        "blame": ["blame.py"],
        "file-operations": ["file_operations.py"],
        "schedulers": ["schedulers.py"],
        "ssh": ["over_ssh.py"],
        "assets": ["assets.py"],
        "logs": ["logs.py", *(["--logs", data / "logs"] if data else [])],
        "sweeps": ["sweeps.py"],
        "training": ["training.py"],
        "training-135m": [
            "training.py",
            "--model=HuggingFaceTB/SmolLM2-135M-Instruct",
            "--steps=3",
            "--rounds=2",
        ],
        "rl": ["rl.py", *trl],
        "rl-same-kernels": ["rl.py", *trl, "--same-kernels"],
        "rl-long-responses": ["rl.py", *trl, "--prompts=1", "--response-len=256", "--steps=2"],
        "rl-prediction": ["rl.py", "--predict"],
        "evolve-pool": ["evolve.py", "pool", problems[0]] if problems else "--kernelbench",
        "evolve-kernelbench": ["evolve.py", "kernelbench", *problems]
        if problems
        else "--kernelbench",
        "evolve-advisor": ["evolve.py", "advisor"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of benchmarks; by default all")
    parser.add_argument(
        "--data",
        type=Path,
        help="a folder with runs.csv, the peers' runs-by-*.csv, configs/, tables/ and logs/",
    )
    parser.add_argument("--scorer", type=Path, help="an independent checker of plans")
    parser.add_argument("--trl-python", help="a Python that has TRL")
    parser.add_argument("--kernelbench", nargs="+", metavar="FILE", help="problem files")
    options = parser.parse_args()
    known = commands(options)
    if unknown := set(options.only) - set(known):
        parser.error(f"no benchmark {unknown.pop()}; there are {', '.join(known)}")
    failed = []
    for name in options.only or known:
        if isinstance(command := known[name], str):
            print(f"\n== {name}: skipped, it needs {command}", flush=True)
            continue
        print(f"\n== {name}", flush=True)
        began = time.monotonic()
        if subprocess.call([sys.executable, HERE / command[0], *command[1:]]):
            failed.append(name)
        print(f"({time.monotonic() - began:.0f} s)", flush=True)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()

"""The inputs of `scaling.py`, each of a size in proportion to `n`."""

import json
from random import Random

from estimates import SCRIPTS
from logs import chatter, megatron


def log(steps, random):
    lines = (
        megatron(step, random.gauss(2, 0.02), 3 / step**0.1) + chatter(step, 0)
        for step in range(1, steps + 1)
    )
    return "".join(lines)


def run_table(rows, random):
    lines = ["model,device,gpus,tp,pp,zero,micro_batch,seq_len,global_batch,step_s"]
    for _ in range(rows):
        model = random.choice(("qwen3-8b", "llama-3-8b", "qwen3-14b"))
        gpus, tp, pp = (random.choice(each) for each in ((16, 32, 64), (2, 4, 8), (1, 2)))
        tokens = 128 * random.randint(8, 32)
        step_s = tokens / gpus / 30 * random.uniform(0.9, 1.1)
        lines.append(f"{model},h100,{gpus},{tp},{pp},1,1,{tokens},256,{step_s:.3f}")
    return "\n".join(lines) + "\n"


def cost_table(nodes):
    def rows(work_us, state_bytes):
        return [
            [gpus, 8, gpus // tp, tp, 1, int(work_us * tp**0.1 / gpus**0.9), state_bytes // tp, 1]
            for gpus in range(8, 8 * nodes + 1, 8)
            for tp in (1, 2, 4, 8)
        ]

    calls = [
        {"name": "generate", "weights_from": "train", "layouts": rows(7e8, 0)},
        {"name": "score", "after": ["generate"], "layouts": rows(1e8, 30)},
        {"name": "judge", "after": ["generate"], "layouts": rows(2e8, 50)},
        {"name": "train", "after": ["score", "judge"], "layouts": rows(5e8, 200)},
    ]
    columns = ["gpus", "align", "dp", "tp", "pp", "time_us", "static_bytes", "active_bytes"]
    return {
        "format": "cost-table/1",
        "gpus": 8 * nodes,
        "gpus_per_node": 8,
        "memory_bytes": 80,
        "iterations": 5,
        "models": {"actor": {"weight_bytes": 10**10}},
        "move": {"latency_us": 20000, "bytes_per_us": 100000},
        "layout_columns": columns,
        "calls": [call | {"model": "actor"} for call in calls],
    }


def recipes(n):
    plain = {"vars": {"n": 0}, "roles": {"work": {"run": ["true", "${vars.n}"]}}}
    variables = {f"v{each}": each for each in range(200 * n)}
    wide = plain | {
        "site": "polaris",
        "cluster": {"account": "lab", "walltime": "1h", "nodes": 10 * n},
        "vars": {"n": 0} | variables,
        "env": {name.upper(): f"x${{vars.{name}}}" for name in variables},
    }
    trainer = {
        "model": "qwen3-8b",
        "cluster": {"device": "h100"},
        "batch": {"global_batch": 8, "seq_len": 1024},
        "roles": {"train": {"engine": "deepspeed", "gpus": 8, "run": ["true"]}},
    }
    step = '[meshwright] {"step": %.0f, "step_s": 0.5}'
    return {
        "wide.yaml": wide,
        "chatty.yaml": {"roles": {"work": {"run": ["seq", "-f", step, str(10_000 * n)]}}},
        "grid.yaml": plain | {"sweep": {"grid": {"vars.n": {"from": 1, "to": 50 * n}}}},
        "few.yaml": plain | {"sweep": {"grid": {"vars.n": {"from": 1, "to": 3 * n}}}},
        "fit.yaml": trainer
        | {"fit": {"largest": "batch.seq_len", "among": list(range(1024, 102400 * n, 1024))}},
    }


def write_inputs(folder, n):
    random = Random(n)
    preamble = "".join(f'export V{each}="${{V{each}:-{each}}}"\n' for each in range(200 * n))
    texts = {
        "megatron.sh": preamble + SCRIPTS["Megatron"].replace("nnodes 8", f"nnodes {8 * n}"),
        "verl.sh": preamble + f"{SCRIPTS['verl'].rstrip()} trainer.nnodes={2 * n}\n",
        "train.log": log(10_000 * n, random),
        "runs.csv": run_table(1000 * n, random),
        "measured.csv": run_table(20 * n, random),
        "table.json": json.dumps(cost_table(12 * n)),
    }
    texts |= {f"short-{each}.log": log(200, random) for each in range(5 * n)}
    texts |= {name: json.dumps(recipe, indent=1) for name, recipe in recipes(n).items()}
    folder.mkdir()
    for name, text in texts.items():
        (folder / name).write_text(text)
    return folder

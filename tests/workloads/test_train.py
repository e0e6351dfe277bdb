import json
import os
import signal

import numpy as np
import pytest
from workloads.ranks import TINY, assert_same_weights, at, run, start

from meshwright.measure.failure import classify

BATCH = {"global_batch": 8, "seq_len": 16}
TEXT = "".join(f"{n} and {n + 1} make {2 * n + 1}.\n" for n in range(200))
# Qwen 3 has norms per head, whose gradients need care under tp; the biases and the tie do too.
AWKWARD = TINY | {"family": "qwen3", "attention_bias": True, "tied_embeddings": True}
SETTINGS = {"data": "text.txt", "steps": 6, "weight_decay": 0.1, "eps": 1e-6}


def train(folder, place, settings=SETTINGS, model=AWKWARD, **options):
    (folder.parent / "text.txt").write_text(TEXT)
    return run(folder, "train", place, settings, **{"model": model, "batch": BATCH} | options)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone") / "run", at(micro_batch=8))


def test_the_loss_falls_and_each_step_is_reported(alone):
    assert alone.figures("step") == [1, 2, 3, 4, 5, 6]
    assert alone.figures("loss")[0] == pytest.approx(np.log(256), abs=0.1)
    assert alone.figures("loss")[-1] < alone.figures("loss")[0] - 0.5
    assert alone.figures("tokens") == [128] * 6
    assert min(alone.figures("step_s")) > 0


@pytest.mark.parametrize(
    "place",
    [
        at(dp=2, zero=3, micro_batch=4),
        at(dp=2, zero=2, micro_batch=1, recompute="full"),
        at(dp=2, zero=0, micro_batch=2),
        at(dp=2, tp=2, zero=3, micro_batch=2),
    ],
    ids=lambda place: str(place.layout),
)
def test_several_ranks_give_one_ranks_losses(alone, place, tmp_path):
    several = train(tmp_path / "run", place)
    assert several.figures("loss") == pytest.approx(alone.figures("loss"), abs=1e-5)
    assert several.figures("grad_norm") == pytest.approx(alone.figures("grad_norm"), rel=1e-4)
    assert_same_weights(several.weights(), alone.weights())


def test_bf16_follows_fp32(alone, tmp_path):
    mixed = train(tmp_path / "run", at(dp=2, tp=2, micro_batch=2), dtype="bf16")
    assert mixed.figures("loss") == pytest.approx(alone.figures("loss"), abs=0.02)
    assert mixed.figures("grad_norm") == pytest.approx(alone.figures("grad_norm"), rel=0.03)
    assert mixed.figures("loss") != alone.figures("loss")


def test_a_run_resumes_on_other_ranks_and_layouts(alone, tmp_path):
    folder, losses = tmp_path / "run", []
    places = at(dp=2, zero=3, micro_batch=4), at(tp=2, micro_batch=8), at(micro_batch=2)
    for steps, place in zip((2, 4, 6), places, strict=True):
        part = train(folder, place, SETTINGS | {"steps": steps})
        losses += part.figures("loss")
    assert losses == pytest.approx(alone.figures("loss"), abs=1e-5)
    assert_same_weights(part.weights(), alone.weights())
    kept = sorted(path.name for path in (folder / "checkpoints").iterdir())
    assert kept == ["data", "model", "step-000000004", "step-000000006"]

    other = train(folder, at(), model=TINY, status=2)
    assert "model.family was qwen3, and now is llama" in other.output()


def test_a_signal_to_one_rank_checkpoints_and_stops_all(tmp_path):
    place, options = at(dp=2, zero=3, micro_batch=4), {"batch": BATCH}
    ranks = start(tmp_path / "run", "train", place, {"steps": 10**6}, **options)
    ranks.wait_for('"step": 2,')
    os.kill(ranks.processes[1].pid, signal.SIGTERM)
    last = ranks.wait(143).figures("step")[-1]
    resumed = run(tmp_path / "run", "train", place, {"steps": last + 1}, **options)
    assert resumed.figures("step") == [last + 1]


def test_a_saved_model_is_fine_tuned_on_responses(alone, tmp_path):
    rows = [{"prompt": f"{n} and 1 make", "completion": f" {n + 1}"} for n in range(10, 17)]
    rows += [{"prompt": "10 and 1 make", "response": " eleven"}]
    rows += [{"prompt": "a prompt that leaves no room", "response": "!"}]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"data": "sums.jsonl", "steps": 4, "lr": 1e-2, "save": False}
    options = {"model": alone.folder / "checkpoints/model", "flow": "sft"}
    one = train(tmp_path / "one", at(micro_batch=8), settings, **options)
    two = train(tmp_path / "two", at(dp=2, zero=3, micro_batch=2), settings, **options)
    assert "skipping 1 of 9 rows" in one.output()
    assert "1 of 9 rows are cut off" in one.output()
    assert one.figures("loss")[0] < alone.figures("loss")[0] - 0.3
    assert one.figures("loss")[-1] < one.figures("loss")[0] - 0.5
    assert two.figures("loss") == pytest.approx(one.figures("loss"), abs=1e-4)


def test_a_vit_learns_synthetic_images_on_any_ranks(tmp_path):
    vit = {"layers": 2, "hidden": 32, "heads": 2, "vocab": 5, "image_size": 16, "patch_size": 4}
    options = {"model": vit, "batch": {"global_batch": 16}}
    settings = {"steps": 8, "save": True}
    one = train(tmp_path / "one", at(micro_batch=16), settings, **options)
    two = train(tmp_path / "two", at(dp=2, zero=3, micro_batch=4), settings, **options)
    assert one.figures("loss")[-1] < one.figures("loss")[0] - 0.3
    assert two.figures("loss") == pytest.approx(one.figures("loss"), abs=1e-4)
    assert two.weights()["classifier.weight"].shape == (5, 32)


def test_experts_are_sharded_too(tmp_path):
    latent = {"mla_kv_rank": 8, "mla_nope_dim": 8, "mla_rope_dim": 4, "mla_v_dim": 8, "kv_heads": 4}
    model = TINY | latent | {"experts": 3, "shared_experts": 1, "dense_layers": 1}
    one = train(tmp_path / "one", at(micro_batch=8), model=model)
    two = train(tmp_path / "two", at(dp=2, zero=3, micro_batch=2, recompute="full"), model=model)
    assert two.figures("loss") == pytest.approx(one.figures("loss"), abs=1e-4)


def test_dropout_is_the_same_after_a_resume(tmp_path):
    model = TINY | {"family": "gpt2", "kv_heads": 4}
    whole = train(tmp_path / "whole", at(micro_batch=4), model=model)
    train(tmp_path / "parts", at(micro_batch=4), SETTINGS | {"steps": 3}, model)
    parts = train(tmp_path / "parts", at(micro_batch=4), model=model)
    assert parts.figures("loss") == whole.figures("loss")[3:]


def test_layers_wide_enough_for_onednn_are_sharded_without_a_warning(tmp_path):
    model = TINY | {"hidden": 128, "layers": 1}
    one = train(tmp_path / "one", at(micro_batch=8), model=model)
    two = train(tmp_path / "two", at(dp=2, zero=3, micro_batch=4), model=model)
    assert two.figures("loss") == pytest.approx(one.figures("loss"), abs=1e-5)
    assert "Warning" not in two.output()


def test_the_memory_cap_gives_a_real_oom(tmp_path):
    def capped(layers, status):
        model = {"layers": layers, "hidden": 256, "heads": 4, "vocab": 256}
        settings = {"steps": 2, "memory_cap": "80MiB"}
        return train(tmp_path / str(layers), at(micro_batch=8), settings, model, status=status)

    # A layer holds 0.8 million parameters, at 16 bytes each.
    assert 24 * 2**20 < capped(2, 0).figures("peak_bytes")[-1] < 80 * 2**20
    # Which allocation fails first varies, and so does the message.
    assert classify(capped(7, 1).output().splitlines(), 1).kind == "host_oom"


def test_a_diverging_run_fails_and_saves_nothing(tmp_path):
    ranks = train(tmp_path / "run", at(micro_batch=8), SETTINGS | {"lr": 1e30}, status=1)
    assert "non-finite loss" in ranks.output()
    assert [path.name for path in (ranks.folder / "checkpoints").iterdir()] == ["data"]


def test_weights_that_overflow_in_the_last_update_are_not_saved(tmp_path):
    settings = SETTINGS | {"lr": 1e30, "steps": 1}
    ranks = train(tmp_path / "run", at(micro_batch=8), settings, status=1)
    assert "non-finite loss" in ranks.output()
    assert not list(ranks.folder.rglob("*.safetensors"))
    assert not list(ranks.folder.rglob("checkpoint.json"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", b"too short", "it holds 9 tokens, and one sequence takes 17"),
        ("tokens.npy", b"no array", "cannot read it as a NumPy array"),
    ],
)
def test_bad_data_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    output = train(tmp_path / "run", at(), {"data": name}, status=2).output()
    assert f"{name}: {message}" in output
    assert "Traceback" not in output


def test_text_documents_and_token_arrays_are_one_stream(alone, tmp_path):
    np.save(tmp_path / "tokens.npy", np.frombuffer(TEXT.encode(), np.uint8))
    rows = (json.dumps({"text": line}) for line in TEXT.splitlines(keepends=True))
    (tmp_path / "documents.jsonl").write_text("\n".join(rows))
    cells = (f'{n},"{line}"' for n, line in enumerate(TEXT.splitlines(keepends=True)))
    (tmp_path / "table.csv").write_text("\n".join(["id,text", *cells]))
    for name in ("tokens.npy", "documents.jsonl", "table.csv"):
        ranks = train(tmp_path / f"run-{name}", at(micro_batch=8), SETTINGS | {"data": name})
        assert ranks.figures("loss") == pytest.approx(alone.figures("loss"), abs=1e-6)

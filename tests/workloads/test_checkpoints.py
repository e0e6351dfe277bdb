"""Checkpoints on real ranks: what is resumed, what is deleted, and what is left alone."""

import json
import shutil
import time

import pytest
from workloads.ranks import TINY, assert_same_weights, at, run

TEXT = "".join(f"{n} and {n + 1} make {2 * n + 1}.\n" for n in range(200))
SETTINGS = {"data": "text.txt", "steps": 4, "checkpoint_steps": 2}
TWO = at(dp=2, zero=3, micro_batch=4)


def train(folder, place=TWO, model=TINY, status=0, env=None, **settings):
    batch = {"global_batch": 8, "seq_len": 16}
    options = {"model": model, "batch": batch, "status": status, "env": env}
    return run(folder / "run", "train", place, SETTINGS | settings, **options)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    (folder / "text.txt").write_text(TEXT)
    return train(folder)


@pytest.fixture
def saved(original, tmp_path):
    """The checkpoints of steps 2 and 4, in a copy of the run."""
    shutil.copytree(original.folder.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / "run/checkpoints"


def names(folder):
    """Return what the folder holds, but for the tokenized data, which is only a cache."""
    return sorted(path.name for path in folder.iterdir() if path.name != "data")


def contents(folder):
    files = (path for name in names(folder) for path in (folder / name).rglob("*"))
    return {path.relative_to(folder): path.read_bytes() for path in files if path.is_file()}


def zero_a_third(path):
    data = bytearray(path.read_bytes())
    third = len(data) // 3
    data[third : 2 * third] = bytes(third)
    path.write_bytes(data)


def drop_checksums(saved):
    """Rewrite the checkpoints in the first version of their format."""
    for path in saved.glob("step-*/checkpoint.json"):
        body = json.loads(path.read_text())
        kept = {key: body[key] for key in ("step", "samples", "model")}
        path.write_text(json.dumps({"format": "checkpoint/1", **kept}))


def test_a_users_folders_and_files_are_neither_resumed_nor_deleted(saved, tmp_path):
    copies = ("step-best", "step-second", "step-000000006", "step-000000099")
    for name in copies:
        shutil.copytree(saved / "step-000000002", saved / name)
    copied = contents(saved / "step-best")
    (saved / "step-20-eval").mkdir()
    for name in ("step-20-eval/scores.txt", "step-000000004/scores.txt", "model/README.md"):
        (saved / name).write_text("mine")
    exported = contents(saved / "model")

    assert train(tmp_path, steps=8).figures("step") == [5, 6, 7, 8]
    for name in ("step-best", "step-second", "step-000000006.kept", "step-000000099"):
        assert contents(saved / name) == copied
    assert names(saved / "step-20-eval") == names(saved / "step-000000004") == ["scores.txt"]
    assert contents(saved / "model.kept") == exported
    assert not (saved / "step-000000002").exists()
    assert (saved / "step-000000008/checkpoint.json").exists()


@pytest.mark.parametrize(
    ("first_format", "name", "damage"),
    [
        (False, "actor.1.safetensors", zero_a_third),
        (False, "checkpoint.json", lambda path: path.unlink()),
        (True, "actor.1.safetensors", zero_a_third),
        (True, "actor.1.safetensors", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(
    original, saved, tmp_path, first_format, name, damage
):
    if first_format:
        drop_checksums(saved)
    damage(saved / "step-000000004" / name)
    ranks = train(tmp_path)
    assert "the checkpoint of step 4 is damaged" in ranks.output()
    assert ranks.figures("step") == [3, 4]
    assert_same_weights(ranks.weights(), original.weights())
    assert names(saved) == ["model", "step-000000002", "step-000000004", "step-000000004.damaged"]


def test_a_checkpoint_that_cannot_be_read_now_is_not_set_aside(saved, tmp_path):
    manifest = saved / "step-000000004/checkpoint.json"
    manifest.unlink()
    manifest.symlink_to(manifest.name)  # Opening it fails, as on an I/O error, even for root.
    before = names(saved)
    assert str(manifest) in train(tmp_path, status=1).output()
    assert names(saved) == before


def test_a_damaged_checkpoint_is_not_kept_in_place_of_a_whole_one(saved, tmp_path):
    train(tmp_path, steps=6, keep_checkpoints=3)
    zero_a_third(saved / "step-000000004/actor.0.safetensors")
    ranks = train(tmp_path, steps=8, keep_checkpoints=3)
    assert "step-000000004 is damaged" in ranks.output()
    assert (saved / "step-000000002/checkpoint.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": TINY | {"heads": 8, "kv_heads": 4}}, "model.heads was 4, and now is 8"),
        ({"steps": 3}, "settings.steps at 3: 4 steps are already done"),
        ({"data": "other.txt"}, "settings.data was text.txt"),
    ],
)
def test_the_ranks_refuse_what_would_spoil_their_checkpoint(saved, tmp_path, change, message):
    (tmp_path / "other.txt").write_text(TEXT[::-1])
    before = contents(saved)
    assert message in train(tmp_path, at(micro_batch=8), status=2, **change).output()
    assert contents(saved) == before


def test_a_step_is_saved_when_the_next_would_pass_the_time_limit(saved, tmp_path):
    env = {"MESHWRIGHT_END_TIME": str(time.time())}
    assert "checkpoint of step 5" in train(tmp_path, steps=6, env=env).output()

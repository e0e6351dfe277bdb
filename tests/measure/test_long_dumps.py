"""Long dumps are thinned and read by several processes, with the same result."""

import json
import pickle
import random

import pytest
from measure.simulated_dumps import entry, hung_job, trace, write_dumps

from meshwright.measure.blame import dumps
from meshwright.measure.blame.snapshots import HISTORY
from meshwright.measure.blame.thinning import without_old_calls
from meshwright.measure.blame.verdict import find_blame


def mixed_trace(draw):
    """Return a dump with rare groups, sends, unfinished calls and call sites that calls share."""
    sites = [{"filename": f"train{n}.py", "line": n} for n in range(6)]
    entries = [
        entry(
            draw.choices(["0", "a", "b"], [200, 50, 1])[0],
            number,
            draw.choices(["all_reduce", "broadcast", "send 0->1"], [50, 5, 2])[0],
            done=draw.random() > 0.01,
            frames=[draw.choice(sites[: 1 + number // 200])],
            time_created_ns=draw.getrandbits(60),
        )
        for number in range(1100)
    ]
    return trace(entries, {"0": "[0, 1]", "a": "[0, 1]", "b": "[0, 1]"})


@pytest.mark.parametrize("seed", range(6))
def test_thinning_changes_no_snapshot(tmp_path, seed):
    path, protocol = tmp_path / "rank_0", 4 if seed == 0 else 2
    path.write_bytes(pickle.dumps(mixed_trace(random.Random(seed)), protocol))
    assert dumps.read_dump(path, 0, thin=True) == dumps.read_dump(path, 0)
    left = len(pickle.loads(without_old_calls(path.read_bytes()))["entries"])
    assert left == 1100 if protocol == 4 else HISTORY < left < 400


def test_thinning_only_shortens_damaged_bytes():
    draw = random.Random(0)
    whole = pickle.dumps(mixed_trace(draw), 2)
    for _ in range(200):
        data = bytearray(whole[: draw.choice([len(whole), draw.randrange(len(whole))])])
        data[draw.randrange(len(data))] = draw.choice(b"(.}uetX\x8aqrhj\xff")
        assert len(without_old_calls(bytes(data))) <= len(data)


@pytest.mark.parametrize("thin", [False, True])
@pytest.mark.parametrize("put", [b"r\x00\x00\x00\x01", b"p16000000\n"])
def test_a_damaged_memo_index_is_refused_before_it_is_allocated(tmp_path, put, thin):
    whole = pickle.dumps(next(hung_job(4, 2, 1)), 2)
    (tmp_path / "rank_0").write_bytes(whole[:-1] + put + b".")
    with pytest.raises(ValueError, match="more objects than it can hold"):
        dumps.read_dump(tmp_path / "rank_0", 0, thin=thin)


def test_a_large_folder_is_read_in_parallel(tmp_path, monkeypatch):
    folder = write_dumps(tmp_path / "dumps", hung_job(80, 8, 70, steps=100))
    (folder / "_dump_0").write_bytes(b"")
    (folder / "_dump_9").write_bytes((folder / "_dump_9").read_bytes()[:9000])
    paths = dumps.find_dumps(folder)
    one_by_one = dumps.read_dumps(paths)
    monkeypatch.setattr(dumps, "_LARGE_FOLDER_BYTES", 1)
    assert dumps._is_large(list(paths.values()))
    snapshots, unread = dumps.read_dumps(paths)
    assert (snapshots, unread) == one_by_one and len(unread) == 2
    assert find_blame(snapshots).ranks == (70,)


def test_json_that_an_editor_has_saved(tmp_path):
    for rank, each in enumerate(hung_job(4, 2, 3)):
        (tmp_path / f"rank_{rank}.json").write_text("\n" + json.dumps(each), "utf-8-sig")
    assert find_blame(dumps.read_dumps(dumps.find_dumps(tmp_path))[0]).ranks == (3,)

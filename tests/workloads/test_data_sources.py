"""The same rows from every kind of source, in every usual set of columns, checked in preflight."""

import gzip
import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import datasets
import pytest
from workloads.ranks import at, make_plan

from meshwright.base.errors import InputError
from meshwright.engines import Role, find_engine
from meshwright.engines.builtin import data_checks, data_files
from meshwright.engines.builtin.data_rows import RowReader
from meshwright.engines.builtin.data_sources import locate
from meshwright.engines.builtin.resuming import data_traits
from meshwright.engines.builtin.train import TrainSettings
from meshwright.workloads.data.sources import SourceRows

ROWS = [{"prompt": f"{n} and 1", "response": f"00{n + 1}"} for n in range(6)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def preflight(folder, data, flow="sft"):
    plan = make_plan("train", at(), flow=flow, batch={"global_batch": 2, "seq_len": 8})
    role = Role("train", settings={"data": data}, plan=plan, folder=folder, workdir=folder)
    return json.loads(find_engine("train").command(role).files["settings.json"])["data"]


def read(folder, data, **options):
    source = TrainSettings(data=preflight(folder, data)).data
    reader = RowReader("sft", source.columns)
    return list(SourceRows(source, locate(source, folder), reader, **options))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    table, other = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    table.to_parquet(folder / "d.parquet")
    (folder / "d [v2].parquet").write_bytes((folder / "d.parquet").read_bytes())
    table.to_csv(folder / "d.csv")
    table.rename_columns({"prompt": "Question", "response": "a"}).to_csv(folder / "qa.csv")
    table.rename_columns({"prompt": "Question", "response": "a"}).to_parquet(folder / "qa.parquet")
    (folder / "d.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    table.select(range(2)).to_json(folder / "part-0.jsonl")
    table.select(range(2, 6)).to_parquet(folder / "part-1.parquet")
    table.save_to_disk(folder / "one")
    datasets.DatasetDict(test=other, train=table).save_to_disk(folder / "two")
    (folder / "repo" / "data").mkdir(parents=True)
    table.to_parquet(folder / "repo" / "data" / "train-00000-of-00001.parquet")
    other.to_parquet(folder / "repo" / "data" / "test-00000-of-00001.parquet")
    (folder / "build.py").write_text(
        f"import datasets\ntable = datasets.Dataset.from_list({ROWS})\n"
        "def splits():\n    return datasets.DatasetDict(train=table.with_format('numpy'))\n"
    )
    return folder


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize(
    "data",
    [
        *("d [v2].parquet", "d.csv", "d.jsonl.gz", "part-*", ["part-0.jsonl", "part-1.parquet"]),
        *(
            "one",
            "one/data-00000-of-00001.arrow",
            "two",
            "repo",
            "build.py:table",
            "build.py:splits",
        ),
        {"path": "qa.csv", "columns": {"prompt": "Question", "response": "a"}},
        {"path": "qa.parquet", "columns": {"prompt": "Question", "completion": "a"}},
    ],
    ids=str,
)
def test_every_source_gives_the_same_rows(saved, data, monkeypatch):
    monkeypatch.chdir(saved)
    assert read(saved, data) == ROWS


@pytest.mark.parametrize("name", ["two", "repo"])
def test_a_split_is_named_or_follows_from_the_purpose(saved, name):
    assert read(saved, {"path": name, "split": "test"}) == ROWS[:1]
    assert read(saved, name, held_out=True) == ROWS[:1]


def test_other_files_or_options_are_other_data(saved):
    def digest(data):
        return data_traits("data", TrainSettings(data=data).data, saved)["data"].value

    parts = ["part-0.jsonl", "part-1.parquet"]
    assert digest("part-*") == digest(parts)
    others = [parts, parts[::-1], parts[0], "two", {"path": "two", "split": "test"}, "a/b"]
    others += [{"path": "a/b", "revision": "v2"}]
    assert len(set(map(digest, others))) == len(others)


CHAT = [user("a"), assistant("b"), user("c"), assistant("d")]
SYSTEM = {"role": "system", "content": "s"}
SHAREGPT = [{"from": who, "value": x} for who, x in zip(["human", "gpt"] * 2, "abcd", strict=True)]


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("sft", {"text": "a", "id": 1}, {"text": "a"}),
        ("sft", {"messages": [*CHAT, user("e")]}, {"prompt": CHAT[:1], "response": CHAT[1:]}),
        ("sft", {"prompt": "a", "messages": CHAT}, {"prompt": CHAT[:1], "response": CHAT[1:]}),
        (
            "sft",
            {"prompt": CHAT[:3], "completion": CHAT[3:]},
            {"prompt": CHAT[:3], "response": CHAT[3:]},
        ),
        (
            "sft",
            {"conversations": SHAREGPT, "system": "s"},
            {"prompt": [SYSTEM, CHAT[0]], "response": CHAT[1:]},
        ),
        (
            "sft",
            {"instruction": "a", "input": "b", "output": "c", "text": "x"},
            {"prompt": "a\n\nb", "response": "c"},
        ),
        (
            "sft",
            {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
            {"prompt": CHAT[:3], "response": "d"},
        ),
        (
            "sft",
            {
                "prompt": [user([{"type": "text", "text": "a"}]) | {"name": None}],
                "response": "b",
                "tools": '[{"x": 1}]',
            },
            {"prompt": CHAT[:1], "response": "b", "tools": [{"x": 1}]},
        ),
        (
            "dpo",
            {"chosen": CHAT, "rejected": [*CHAT[:3], assistant("x")]},
            {"prompt": CHAT[:3], "chosen": CHAT[3:], "rejected": [assistant("x")]},
        ),
        (
            "dpo",
            {"prompt": "a", "chosen": CHAT[:2], "rejected": [CHAT[0], assistant("x")]},
            {"prompt": "a", "chosen": CHAT[1:2], "rejected": [assistant("x")]},
        ),
        (
            "dpo",
            {"chosen": "It is green.", "rejected": "It is grey."},
            {"prompt": "It is", "chosen": " green.", "rejected": " grey.", "plain": True},
        ),
    ],
)
def test_the_usual_columns(kind, row, expected):
    assert RowReader(kind).read(row) == expected


def test_a_prompt_keeps_its_columns_for_the_reward():
    row = {"prompt": CHAT[:1], "data_source": "sums", "reward_model": {"ground_truth": "7"}}
    row |= {"extra_info": {"index": 0}, "note": None}
    assert RowReader("prompts").read(row) == row | {"ground_truth": "7"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("qa.parquet", r"no column 'prompt'\n  It has Question, a\. .*columns: \{prompt: NAME\}"),
        ("qa.csv", "no column 'prompt': it starts with 'Question,a'"),
        ({"path": "one", "columns": {"prompt": "q"}}, "no column 'q'"),
        ({"path": "qa.csv", "columns": {"Question": "prompt"}}, "none of our columns"),
        ({"path": "two", "split": "dev"}, "no split 'dev'\n.*test, train"),
        ({"path": "d.csv", "split": "train"}, "`split` has no effect"),
        ({"path": "a/b", "splits": "train"}, "Did you mean 'split'"),
        ("*.tsv", "no file matches"),
        ("absent/d.jsonl", "no such file"),
        ("repo/dat", "no such file"),
        ("build.py:tabel", "Did you mean 'table'"),
    ],
)
def test_preflight_names_the_fault(saved, data, message):
    with pytest.raises(InputError, match=message):
        preflight(saved, data)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.txt", b"", "the file is empty"),
        ("d.txt", b"\xef\xbb\xbf\r\n ", "the file is empty"),
        ("d.txt", b"fine\n" * 50_000 + b"caf\xe9\n", "d.txt:50001: not UTF-8"),
        ("d.jsonl", b'{"text": "a"}\n' * 500 + b'{"text": "\xe9"}', "d.jsonl:501: not UTF-8"),
        ("d.jsonl", b'{"content": "a"}\n' * 500, "d.jsonl:1: the row has no 'text'"),
        ("d.json", json.dumps([{"text": "a"}] * 500).encode(), "JSON array, larger than the limit"),
        ("d.jsonl", b'{"text": "a"}' * 500, "d.jsonl:1: a line longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_large_file_is_checked_too(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(data_checks, "_MOST_PARSED_BYTES", 1000)
    monkeypatch.setattr(data_files, "MAX_ARRAY_BYTES", 1000)
    monkeypatch.setattr(data_files, "MAX_LINE_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        preflight(tmp_path, name, "train")


def test_preflight_imports_neither_torch_nor_datasets(saved):
    program = (
        "import sys, pathlib\n"
        "from meshwright.engines import Role\n"
        "from meshwright.engines.builtin.train import TrainSettings, check_data\n"
        "for name in ('d.parquet', 'two', 'owner/name'):\n"
        "    source = TrainSettings(data=name).data\n"
        "    check_data(Role('r', workdir=pathlib.Path()), 'data', source, 'sft')\n"
        "assert not {'torch', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=saved, check=True)


@pytest.mark.parametrize("text", ["ab\ncd\r\nefghijklmnop\n\nq", "abcde", "abcdef", "abcd\nefgh\n"])
def test_passages_end_at_the_last_line_end_that_fits(tmp_path, monkeypatch, text):
    monkeypatch.setattr(data_files, "_PASSAGE_CHARACTERS", 5)
    (path := Path(tmp_path, "d.txt")).write_bytes(text.encode())
    passages = list(data_files.passages(path))
    assert "".join(passages) == text.replace("\r", "")
    for passage, following in pairwise(passages):
        assert len(passage) <= 5
        assert passage.endswith("\n") or (len(passage) == 5 and "\n" not in passage)
        assert "\n" not in following[: 5 - len(passage)]

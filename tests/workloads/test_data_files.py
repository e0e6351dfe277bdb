"""Tables are read by their columns, and nothing else passes for plain text."""

import csv
import gzip
import io
import random

import pytest
from workloads.ranks import at, make_plan

from meshwright.base.errors import InputError
from meshwright.engines import Role, find_engine
from meshwright.engines.builtin.data_files import file_rows
from meshwright.engines.builtin.data_rows import RowReader

PAIRS = [("2, plus 2?", "4"), ('Say "hi"', "hi")]


def read_rows(path, kind):
    return list(file_rows(path, RowReader(kind)))


def preflight(folder, name, content, flow="train"):
    (folder / name).write_bytes(content)
    plan = make_plan("train", at(), flow=flow, batch={"global_batch": 2, "seq_len": 8})
    role = Role("train", settings={"data": name}, plan=plan, folder=folder, workdir=folder)
    find_engine("train").command(role)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", 'prompt,response\n"2, plus 2?",4\n"Say ""hi""",hi\n'),
        ("d.CSV", '\ufeffsep=;\r\nPrompt;Response;;\r\n2, plus 2?;4;;\r\n;;;\r\n"Say ""hi""";hi;;'),
        ("d.csv", 'Sums, v2\n\n,completion,prompt\n0,4,"2, plus 2?"\n1,hi,"Say ""hi"""\n'),
        ("d.csv", 'prompt, response\n"2, plus 2?", 4\nprompt, response\nSay "hi", "hi"\n'),
        ("d.tsv", 'prompt\tresponse\n2, plus 2?\t4\nSay "hi"\thi\n'),
        ("d.txt", 'prompt\tresponse\r\n2, plus 2?\t4\r\n"Say ""hi"""\thi\r\n'),
    ],
)
def test_a_table_is_read_as_it_is_commonly_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert [(x["prompt"], x["response"]) for x in read_rows(tmp_path / name, "sft")] == PAIRS


def test_any_written_table_reads_back(tmp_path):
    chance = random.Random(0)
    for _ in range(200):
        columns = chance.sample(["text", "id", "note"], 3)[: chance.randint(1, 3)]
        columns = columns if "text" in columns else ["text"]
        rows = [
            {name: "".join(chance.choices('ab é,;|\t"\n', k=6)) + "x" for name in columns}
            for _ in range(4)
        ]
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, delimiter=chance.choice(",;\t|"))
        writer.writeheader()
        writer.writerows(rows)
        (tmp_path / "d.csv").write_bytes(text.getvalue().encode())
        assert read_rows(tmp_path / "d.csv", "text") == [{"text": x["text"]} for x in rows]


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    (tmp_path / "d.tsv").write_text('id\ttext\n1\t"Hi," she said\n2\t"so\n')
    assert [x["text"] for x in read_rows(tmp_path / "d.tsv", "text")] == ['"Hi," she said', '"so']


def test_messages_in_a_cell_are_messages(tmp_path):
    chat = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    (tmp_path / "d.csv").write_text(f'messages\n"{chat}"\n')
    (row,) = read_rows(tmp_path / "d.csv", "sft")
    assert (row["prompt"], row["response"]) == (chat[:1], chat[1:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", b"question,answer\na,b\n", "no column 'text': it starts with 'question,answer'"),
        ("d.csv", b"prompt,response\na,b\n", "set `flow: sft`"),
        (
            "d.csv",
            b"id,text\n1,a\n2,b, and c\n",
            "d.csv:3: this row has 3 cells, but the header has 2",
        ),
        ("d.csv", b'id,text\n1,"a\n2,b\n', "d.csv:2: a quoted cell does not end"),
        ("d.csv", b"text,Text\na,b\n", "two columns are named text"),
        ("d.tsv", b"id\ttext\n", "no rows"),
        ("d.csv", "text\na\n".encode("utf-16"), "UTF-16"),
        ("d.txt", b'{"content": "a"}\n', "the row has no 'text'"),
        ("d.parquet", b"PAR1\x15\x04", "cannot read it as Parquet"),
        ("d.jsonl.gz", gzip.compress(b"{}", mtime=0)[:-9], "cannot read it: Compressed file ended"),
        ("data", gzip.compress(b"text", mtime=0), "a compressed file"),
        ("d.xlsx", b"PK\x03\x04", "a spreadsheet"),
        ("d.dat", b"\x01\0\x02\0" * 99, "a binary file"),
        ("d.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_preflight_says_what_a_file_is(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        preflight(tmp_path, name, content)

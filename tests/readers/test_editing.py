"""Configs are read as flat settings, and an edited copy reads back with only its changes."""

import json
import random
import tomllib
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

from meshwright.base.errors import InputError
from meshwright.readers.editing import REMOVED, Change, edit
from meshwright.readers.reading import read_command, read_config, read_script


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def script(text, **env):
    return read_script(write("train.sh", text), env=env)


def changed(reading, changes, target=None):
    target = target or reading.entry_config or reading.commands[-1]
    return edit(reading, [Change(target, name, value) for name, value in changes.items()])


@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        ("TP=8  # wide\nt --tp $TP", {"--tp": 4}, "TP=4  # wide\nt --tp $TP"),
        ('export TP="${TP:-8}"\nt --tp=$TP', {"--tp": 4}, 'export TP="${TP:-4}"\nt --tp=$TP'),
        ("A=(\n  --tp 8 # a\n)\nt ${A[@]}", {"--tp": 16}, "A=(\n  --tp 16 # a\n)\nt ${A[@]}"),
        ("N=$((2 * 4))\nt n=$N", {"n": 2}, "N=2\nt n=$N"),
        ("TP=8\nt --tp $TP --out tp$TP", {"--tp": 4}, "TP=8\nt --tp 4 --out tp$TP"),
        ("TP=8\nt --tp $TP > tp$TP.log", {"--tp": 4}, "TP=8\nt --tp 4 > tp$TP.log"),
        ("T=8\nexport N=$T\nt --tp $T", {"--tp": 4}, "T=8\nexport N=$T\nt --tp 4"),
        ("T=8\nt --tp $T --etp $T", {"--tp": 4, "--etp": 4}, "T=4\nt --tp $T --etp $T"),
        ("T=8\nt --tp $T --etp $T", {"--tp": 4, "--etp": 2}, "T=2\nt --tp 4 --etp $T"),
        (
            "M=1 G=8\nt --m $M --g $G --all $((M * G))",
            {"--m": 2, "--g": 4},
            "M=2 G=4\nt --m $M --g $G --all $((M * G))",
        ),
        ("t --tp ${TP:-8}", {"--tp": 4}, "t --tp ${TP:-4}"),
        ("t --tp ${FROM_CALLER:-8}", {"--tp": 4}, "t --tp 4"),
        ("t --tp 1 --tp 2", {"--tp": 4}, "t --tp 1 --tp 4"),
        ("t a.on=true", {"a.on": False}, "t a.on=false"),
        ("t --x a", {"--x": "b; $(c) 'd'"}, "t --x 'b; $(c) '\"'\"'d'\"'\"''"),
        ('t \\\n  a=1 \\\n  "$@"', {"+b.c": 2}, 't \\\n  a=1 \\\n  +b.c=2 \\\n  "$@"'),
        (
            "A=(\n  --recompute-a x\n)\nt ${A[@]}",
            {"--recompute-b": 1},
            "A=(\n  --recompute-b 1\n  --recompute-a x\n)\nt ${A[@]}",
        ),
        ("t --a 1 | tee log", {"--sp": True}, "t --a 1 --sp | tee log"),
        ("t \\\n  --a $((1 + 1)) \\\n  --b\nu=1", {"--a": REMOVED}, "t \\\n  --b\nu=1"),
        ("t \\\n  --a 1 \\\n  --b\nu=1", {"--b": False}, "t \\\n  --a 1\nu=1"),
        (
            'A=(\n  "--a" "1"\n  --b\n)\nt "${A[@]}" --a 2',
            {"--a": REMOVED},
            'A=(\n  --b\n)\nt "${A[@]}"',
        ),
        ('A="--tp 8"\nu $A\nt $A', {"--tp": 4}, 'A="--tp 8"\nu $A\nt $A --tp 4'),
        (
            'export C="t --tp 8"\nsrun bash -c "$C"',
            {"--tp": 4, "--sp": True},
            'export C="t --tp 4 --sp"\nsrun bash -c "$C"',
        ),
        (
            "if probe; then t --tp 8 > a; else t --tp 8; fi",
            {"--tp": 4},
            "if probe; then t --tp 4 > a; else t --tp 4; fi",
        ),
    ],
)
def test_a_value_changes_where_it_is_defined_unless_that_feeds_something_else(
    before, changes, after
):
    assert changed(script(before, FROM_CALLER="2"), changes).text == after


def test_each_edit_has_the_line_of_the_original_and_the_text_around_it():
    reading = script("A=(\n --drop 1\n --mbs 1\n)\nTP=8\nt ${A[@]} --tp $TP\n")
    edits = changed(reading, {"--drop": REMOVED, "--tp": 4, "--new": "x", "--mbs": 1}).edits
    assert [(str(e.file), e.line, e.old, e.new) for e in edits] == [
        ("train.sh", 2, "--drop 1", ""),
        ("train.sh", 5, "TP=8", "TP=4"),
        ("train.sh", 6, "", "--new x"),
    ]


def test_a_change_that_cannot_be_made_alone_is_refused():
    reading = script("for n in 1 2; do\n  t --n $n --sp\ndone")
    with pytest.raises(InputError, match=r"train\.sh:2: cannot remove --sp without changing"):
        changed(reading, {"--sp": REMOVED})


def test_a_wrapper_and_a_command_line_can_be_edited():
    reading = read_command(["torchrun", "--nproc_per_node", "8", "t.py", "--x", "a b"], env={})
    copy = changed(reading, {"--nproc_per_node": 4, "--nnodes": 2}, reading.commands[0].wrappers[0])
    copy.write("new.sh")
    command = read_script("new.sh", env={}).commands[0]
    assert (command.processes.value, command.get("--x").value) == (8, "a b")


def test_a_here_document_is_edited_with_the_flag_that_shares_its_variable():
    text = 'M=1\ncat > ds.json <<E\n{\n  "micro": $M,\n  "stage": 1\n}\nE\nt --m $M --ds ds.json\n'
    reading = script(text)
    command = reading.commands[-1]
    config = reading.config(command.get("--ds"))
    changes = [
        (command, "--m", 2),
        (config, "micro", 2),
        (config, "stage", 3),
        (config, "a.b", "$x"),
    ]
    copy = edit(reading, [Change(*change) for change in changes])
    assert copy.text == text.replace("M=1", "M=2").replace(": 1\n", ': 3,\n  "a": {"b": "\\$x"}\n')


@pytest.mark.parametrize("destination", ["new.sh", "elsewhere/new.sh"])
def test_other_files_that_change_are_copied_and_no_input_is_touched(destination):
    inputs = {
        "lib/model.sh": "ARGS=(--tp 8)\n",
        "lib/same.sh": "PP=2\n",
        "conf/run.yaml": "deepspeed: conf/ds.json  # stage\n",
        "conf/ds.json": '{"stage": 1}',
        "train.sh": 'D=$(dirname "$0")\n. "$D/lib/model.sh"\n. $D/lib/same.sh\n'
        "python $D/t.py ${ARGS[@]} --pp $PP --config=conf/run.yaml\n",
    }
    for name, text in inputs.items():
        write(name, text)

    def parts(reading):
        command = reading.commands[-1]
        return command, reading.config(reading.config(command.get("--config")).get("deepspeed"))

    reading = read_script("train.sh", env={})
    command, config = parts(reading)
    paths = edit(reading, [Change(command, "--tp", 4), Change(config, "stage", 3)]).write(
        destination
    )
    assert {path.name for path in paths} == {
        "new.sh",
        "new.model.sh",
        "new.run.yaml",
        "new.ds.json",
    }
    command, config = parts(read_script(destination, env={}))
    assert (command.get("--tp").value, command.get("--pp").value) == ("4", "2")
    assert (command.program, config.get("stage").value) == ("./t.py", 3)
    assert {name: Path(name).read_text() for name in inputs} == inputs


def test_a_copy_beside_the_original_names_its_files_as_the_original_does():
    write("models/a.sh", "A=(--tp 8)\n")
    write("a.json", '{"stage": 1}')
    text = 'D=$(dirname $0)\n. "$D/models/a.sh"\nF=a.json\nls $F\nt ${A[@]} --ds $F\n'
    reading = script(text)
    command = reading.commands[-1]
    config = reading.config(command.get("--ds"))
    edit(reading, [Change(command, "--tp", 4), Change(config, "stage", 2)]).write("b.sh")
    expected = text.replace("models/a.sh", "b.a.sh").replace("a.json", "b.a.json")
    assert Path("b.sh").read_text() == expected


@pytest.mark.parametrize("destination", ["train.sh", "./lib.sh", "link.sh", "."])
def test_an_input_is_never_overwritten(destination):
    write("lib.sh", "A=1")
    reading = script(". lib.sh; t --tp 8")
    Path("link.sh").symlink_to("train.sh")
    with pytest.raises(InputError, match=r"own files|a folder"):
        changed(reading, {"--tp": 4}).write(destination)
    assert Path("train.sh").read_text() == ". lib.sh; t --tp 8"


def test_a_copy_keeps_line_ends_the_byte_order_mark_and_the_mode():
    reading = script("\ufeff# é\r\nTP=8\r\nt \\\r\n\t--tp $TP\r\n")
    Path("train.sh").chmod(0o700)
    changed(reading, {"--tp": 16, "--sp": True}).write("new.sh")
    expected = "\ufeff# é\r\nTP=16\r\nt \\\r\n\t--tp $TP \\\r\n\t--sp\r\n"
    assert Path("new.sh").read_bytes() == expected.encode()
    assert Path("new.sh").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "# top\nlr: 1e-5\nmodel:\n\ton: yes\n\tdims: [1, 2]\n"),
        ("a.json", '{\n"lr": 1e-5,\n"model": {\n"on": true,\n"dims": [1, 2]},\n}'),
        ("a.toml", "# top\nlr = 1e-5\n[model]\non = true # x\ndims = [1,\n 2]\n"),
    ],
)
def test_a_config_is_flat_settings_with_lines(name, text):
    settings = read_config(write(name, text)).entry_config.settings.values()
    expected = [("lr", 1e-5, 2), ("model.on", True, 4), ("model.dims", [1, 2], 5)]
    assert [(s.name, s.value, s.line) for s in settings] == expected


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.yaml", "a: 1\nb: c: d\n", "a.yaml:2: not valid YAML"),
        ("a.yaml", "a:\n\tb:\n  c: 1\n", "a.yaml:2: not valid YAML: this line is indented with"),
        ("a.yaml", "- 1\n", "expected keys with values"),
        ("a.yaml", "a: &a [*a]\n", "nested too deeply"),
        ("a.json", '{\n"a" 1}', "a.json:2: not valid JSON"),
        ("a.toml", "a = 1\nb = one\n", "a.toml:2: not valid TOML"),
        ("a.toml", "a = 1\na = 2\n", "a.toml:2: not valid TOML"),
        (
            "a.yaml",
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "limit of 10,000",
        ),
    ],
    ids=range(8),
)
def test_a_bad_config_is_refused_with_its_line(name, text, said):
    with pytest.raises(InputError) as raised:
        read_config(write(name, text))
    assert said in str(raised.value)


def test_what_shares_a_yaml_anchor_keeps_its_value():
    text = "base: &base\n  tp: &n 8 # wide\nep: *n\nrun:\n  <<: *base\n  pp: 1\n"
    reading = read_config(write("a.yaml", text))
    assert changed(reading, {"run.tp": 2}).text == text + "  tp: 2\n"
    reading = read_config(write("a.yaml", "tp: &n 8 # wide\nep: *n\n"))
    assert changed(reading, {"tp": 2}).text == "tp: &n 2 # wide\nep: 8\n"


VALUES = [
    0,
    8,
    -1,
    0.5,
    1e-05,
    True,
    False,
    "full",
    "no",
    "12",
    "a: b #c",
    'q"\\',
    "",
    [1, 2],
    ["a"],
]


def flat(tree, prefix=""):
    items = {}
    for key, value in tree.items():
        items |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return items


def random_tree(chance, depth=2):
    tree = {f"k{n}": deepcopy(chance.choice(VALUES)) for n in range(chance.randint(2, 3))}
    return tree | {f"t{n}": random_tree(chance, depth - 1) for n in range(chance.randint(0, depth))}


def as_toml(tree, path=()):
    lines = [f"[{'.'.join(path)}]"] if path else []
    lines += [f"{k} = {json.dumps(v)}  # note" for k, v in tree.items() if not isinstance(v, dict)]
    tables = [as_toml(v, (*path, k)) for k, v in tree.items() if isinstance(v, dict)]
    return "\n".join([*lines, "", *tables])


FORMATS = {
    "yaml": (
        lambda tree, c: yaml.dump(tree, default_flow_style=c.choice([None, False])),
        yaml.safe_load,
    ),
    "json": (lambda tree, c: json.dumps(tree, indent=c.choice([None, 2])), json.loads),
    "toml": (lambda tree, c: as_toml(tree), tomllib.loads),
}


def random_changes(chance, names, new_names, values):
    changes = {name: chance.choice(values) for name in chance.sample(names + new_names, 3)}
    return changes | {chance.choice(names): REMOVED}


@pytest.mark.parametrize("format", FORMATS)
def test_an_edited_config_holds_just_the_changes_for_another_parser(format):
    dump, load = FORMATS[format]
    for seed in range(40):
        chance = random.Random(seed)
        tree = random_tree(chance)
        text = dump(tree, chance).replace("\n", chance.choice(["\n", "\r\n"]))
        changes = random_changes(chance, [*flat(tree)], ["n", "t0.n", "new.a", "new.b.c"], VALUES)
        changed(read_config(write(f"a.{format}", text)), changes).write(f"b.{format}")
        new = Path(f"b.{format}").read_bytes().decode()
        expected = {k: v for k, v in (flat(tree) | changes).items() if v is not REMOVED}
        assert repr(sorted(flat(load(new)).items())) == repr(sorted(expected.items()))
        assert new.count("# note") == text.count("# note")
        assert "\r" not in text or new.count("\n") == new.count("\r\n")


def random_script(chance):
    lines, groups = ["S=4 # shared"], {"A": [], "B": [], "": []}
    for n in range(6):
        definition = chance.choice(
            ["{}", "'{}'", "${{V:-{}}}", "$(({} * S))", "$S", "$(expr {} + 1)"]
        )
        lines.append(f"{chance.choice(['', 'export '])}V{n}={definition.format(n + 1)} # note")
        value = chance.choice([f"$V{n}", f"${{V{n}}}", "$S", "7", f"x$V{n}"])
        groups[chance.choice([*groups])].append(f"--f{n}{chance.choice(' =')}{value}")
    lines += ["A=(", *(f"  {flag} # note" for flag in groups["A"]), ")"]
    lines.append('B="' + " \\\n  ".join(groups["B"]) + '"')
    command = " \\\n  ".join(["torchrun t.py --out run$S", "${A[@]}", "$B", *groups[""]])
    launch = chance.choice(["{}", 'CMD="{}"\neval $CMD', 'srun bash -c "{}"', "f() {{ {}; }}; f"])
    return "\n".join([*lines, launch.format(command.replace("[@]", "[*]")), ""])


def test_an_edited_script_reads_back_with_just_the_changes():
    def values(path):
        return {s.name: s.value for s in read_script(path, env={}).commands[-1].settings}

    for seed in range(60):
        chance = random.Random(seed)
        text = random_script(chance)
        reading = script(text)
        names = [f"--f{n}" for n in range(6)]
        changes = random_changes(chance, names, ["--g", "--f9"], ["2", "16", "full"])
        changed(reading, changes).write("new.sh")
        expected = {k: v for k, v in (values("train.sh") | changes).items() if v is not REMOVED}
        assert values("new.sh") == expected
        assert Path("new.sh").read_text().count("# note") == text.count("# note")

"""The reader agrees with bash itself, on scripts that are generated here and touch nothing."""

import random
import re
import shutil
import subprocess

import pytest

from meshwright.readers.reading import read_script
from meshwright.readers.values import UNKNOWN

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

TEXTS = [
    "a",
    "llama-7b",
    "x y",
    " two  spaces ",
    "",
    "/data/run.1/model.tar.gz",
    "a,b:c",
    "Qwen3_B",
]
PATTERNS = ["*", "a*", "*/", "/*", ".*", "*.", "?", "[a-m]*", "*[0-9]*", "x y", "-", "[!a]", "l"]
PRELUDE = """\
A=alpha; B='b  c'; C=; N=3; M=-7; K=12; L=(one 'two three' 4); E=(); declare -A H=([k]=v [n]=5)
set -- first 'second word' 3
"""


class Generator:
    """Makes scripts whose only program is `show`, besides text utilities that have no files."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.names = 0

    def fill(self, templates, depth):
        makers = {
            "V": lambda: self.pick("ABC"),
            "I": lambda: self.pick("NMK"),
            "D": lambda: str(self.random.randint(1, 4)),
            "P": lambda: self.pick(PATTERNS).replace(" ", "\\ "),
            "T": lambda: self.pick(TEXTS),
            "X": lambda: self.expansion(depth - 1),
            "W": lambda: self.word(depth - 1),
            "N": lambda: self.number(depth - 1),
            "C": lambda: self.condition(depth - 1),
            "S": lambda: self.statement(depth - 1),
        }
        self.names += 1
        first, *rest = self.pick(templates).replace("§#", str(self.names)).split("§")
        return first + "".join(makers[part[0]]() + part[1:] for part in rest)

    def number(self, depth):
        if depth <= 0:
            return self.fill(["§D", "§I", "$§I", "0x1f", "010", "${#§V}", "H[n]", "${#L[@]}"], 0)
        signs = ["+", "-", "*", "<", ">=", "==", "!=", "&&", "||", "&", "|", "^"]
        forms = ["(§N)", "§N / §D", "§N % §D", "- §N", "! §N", "(§N ? §N : §N)", "§D ** §D"]
        return self.fill([f"§N {sign} §N" for sign in signs] + forms + ["(§N << §D)"], depth)

    def expansion(self, depth):
        simple = [
            "$§V",
            "${§V}",
            "$§I",
            "${#§V}",
            "${§V:§D}",
            "${§V:§D:§D}",
            "${§V^^}",
            "${§V,,}",
            "${§V^}",
            "${§V#§P}",
            "${§V##§P}",
            "${§V%§P}",
            "${§V%%§P}",
            "${§V//[a-c]/_}",
            "${§V/l}",
            "${§V/#a/z}",
            "${§V/%c/z}",
            "${L[@]}",
            "${L[*]}",
            "${L[1]:-no}",
            "${#L[@]}",
            "${L[@]:1:§D}",
            "${L[@]/o/0}",
            "${!L[@]}",
            "${E[@]}",
            "${H[k]}",
            "$@",
            "$*",
            "$#",
            "${1:-one}",
            "${4-four}",
            "${@:2}",
            "${U:-unset}",
            "${U+set}",
            "${§V:+yes}",
            "${§V-no}",
            "${L[-1]}",
        ]
        nested = ["${§V:-§X}", "${§V:+§X}", "${U:-§X}", "$((§N))", "$[§N]", "${§V: -§D}"]
        nested += ["$(echo §W)", "$(printf '%s,' §W)", '$(basename "/p/$§V/f.sh" .sh)']
        nested += ['$(dirname "/p/§T/x")', "`expr $§I \\* §D + §D`", "$(seq -s, §D 6)"]
        nested += ['$(echo "$§V" | tr a-z A-Z)', '$(echo "$§V" | cut -d/ -f§D)', "$(seq §D)"]
        nested += ["$(echo \"$§V\" | sed 's/[ab]/<&>/g')", "$(printf %03d $§I)", '${U:-"§T"}']
        nested += ["$(echo $§V | wc -w)", "$(if §C; then echo y; else echo n; fi)"]
        return self.fill(simple if depth <= 0 else simple + nested * 2, depth)

    def word(self, depth):
        forms = ["§X", '"§X"', '"§X"', "'§T'", '"§T"', "--k=§X", '"§T§X"', "§X§X", "p\\ q", "\\$A"]
        return self.fill([*forms, "'§T'\"§X\"", "$'t\\tb'", '"\\"q\\" \\n"', "é#x"], depth + 1)

    def condition(self, depth):
        forms = ['[ "$§V" = "§T" ]', "[ $§I -gt §D ]", '[ -z "$§V" ]', "[[ $§V == §P ]]", "true"]
        forms += ["[[ -n $§V && $§I -le §D ]]", "(( §N ))", "[[ $§V =~ ^[a-z]+$ ]]", "false"]
        forms += ['test "$§V" != a -a $§I -ne §D', "[[ ! ( $§V < m || -v U ) ]]", "[ $# -ge §D ]"]
        joined = ["§C && §C", "§C || §C", "{ ! { §C; }; }", "{ ! §C; }", 'echo "$§V" | grep -q a']
        joined += ['echo "$§V" 2>&1 | cat | tr a b | grep -q b || §C', "! echo a | grep -q a"]
        return self.fill(forms if depth <= 0 else forms + joined, depth)

    def statement(self, depth):
        forms = ["show §W §W", "show §W \\\n\t§W §W", "§V=§W", "§V+=§W", "§I=$((§N))", "shift"]
        forms += ["L=(§W x §W)", "L+=(§W # note\n §W)", "L[0]=§W", "((§I += §N))", "let §I++"]
        forms += ['export §V="§X"', "set -- §W §W", ': "${§V:=§T}"', "show {a,b}{1..§D}", "H[k]=§W"]
        forms += ['IFS=/ read -r A B <<< "$§V"', "read -r C <<END\n$§V §D\nEND\n:", "A=1 B=2"]
        nested = ["if §C; then §S; fi", "if §C\nthen\n§S\nelif §C; then §S; else §S; fi"]
        nested += [
            "§C && { §S; } || { §S; }",
            "( §S; §S )",
            "{ §S\n§S; }",
            "§C && show > /dev/null",
        ]
        nested += ['for v in §W 1; do show "$v"; §C && continue; §S; done']
        nested += ["for ((i§#=0; i§#<§D; i§#++)); do §S; §C && break; done"]
        nested += ["w§#=0; while [ $((w§#++)) -lt §D ]; do §S; done"]
        nested += ["case $§V in\n§P|b) §S;;\n(§P) §S ;&\nz) §S;;\n*) §S\nesac"]
        nested += ['f§#() {\nlocal §V=§W\n§S; §C && return 3; show "$@"\n}\nf§# §W; show $?']
        nested += ["eval 'show \"$§V\"' $§I", '(export A; bash -c \'show "$A" "$1"\' - §D)']
        return self.fill(forms if depth <= 0 else forms + nested * 2, depth)

    def script(self):
        lines = [self.statement(2) for _ in range(10)]
        # Wildcards in results would match this machine's files, and the reader leaves them alone.
        return PRELUDE + "\n".join(lines) + '\nshow "$A" "$B" "$C" $N $M $K "${L[@]}" "$@"\n'


class DoubtfulGenerator(Generator):
    """Makes scripts that also ask `probe`, whose answers the reader cannot know."""

    def condition(self, depth):
        return self.fill(["probe §D"], 0) if self.pick([True, False]) else super().condition(depth)

    def expansion(self, depth):
        return (
            self.fill(["$(probe §D)"], 0)
            if self.random.random() < 0.1
            else super().expansion(depth)
        )

    def script(self):
        lines = [self.statement(2) for _ in range(4)]
        values = '"$A" "$B" "$C" "$N" "$M" "$K" "${L[*]}" "${L[1]-}" "${#L[@]}" "$*" "${1-}" "$#"'
        return PRELUDE + "\n".join(lines) + f"\nshow {values}\n"


def shown_by_bash(path, answers=0):
    probe = f"probe() {{ (({answers} >> $1 & 1)) && echo llama $1; }}"
    show = "show() { printf '%s\\0' \"$@\" '<end>' >&3; }; export -f show; exec 3>&1 >/dev/null"
    command = ["bash", "-fc", f"{probe}; {show}; source ./{path.name}"]
    env = {"PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, cwd=path.parent, env=env, capture_output=True, text=True)
    return [call.split("\0")[:-1] for call in done.stdout.split("<end>\0")[:-1]], done.stderr


def shown_by_reader(path):
    # The reader reports a repeated command once, so each call is given a number of its own.
    text = 'show() { program $((++calls)) "$@"; return 0; }; ' + path.read_text()
    commands = read_script(path, env={}, text=text).commands
    return [[word.text for word in command.arguments[1:]] for command in commands]


def distinct(calls):
    return list(dict.fromkeys(map(tuple, calls)))


def check(seed, folder):
    path = folder / "generated.sh"
    path.write_text(Generator(seed).script())
    expected, errors = shown_by_bash(path)
    assert not errors
    assert distinct(shown_by_reader(path)) == distinct(expected)


@pytest.mark.parametrize("first_seed", range(0, 150, 50))
def test_programs_get_the_arguments_that_bash_gives_them(first_seed, tmp_path):
    for seed in range(first_seed, first_seed + 50):
        check(seed, tmp_path)


def check_doubts(seed, folder):
    """Return how many of the last command's values were wholly known."""
    path = folder / "generated.sh"
    path.write_text(DoubtfulGenerator(seed).script())
    read = shown_by_reader(path)[-1]
    for answers in (0, 0b01010, 0b11110):
        for text, actual in zip(read, shown_by_bash(path, answers)[0][-1], strict=True):
            pattern = ".*".join(re.escape(part.strip()) for part in text.split(UNKNOWN))
            assert re.fullmatch(pattern, actual.strip(), re.DOTALL), (seed, text, actual)
    return sum(UNKNOWN not in text for text in read)


def test_what_is_read_as_known_holds_whatever_the_unknown_parts_turn_out_to_be(tmp_path):
    known = sum(check_doubts(seed, tmp_path) for seed in range(60))
    assert 60 * 6 < known < 60 * 12

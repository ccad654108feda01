"""What is made of a command in the executor's shell line. A real shell supplies the executor's words."""

import subprocess

import pytest

from executor.mesos import arguments
from executor.mesos.payloads.marathon import call_in, whole_command
from executor.mesos.shell_line import check_line, check_stays_inside
from isolators.errors import Invalid

MARATHON = "chmod ug+rx './x' && exec './x' "


@pytest.fixture
def words_of(tmp_path):
    """Runs a line whose program `./x` only records its arguments."""
    (program := tmp_path / "x").write_text('#!/bin/sh\nfor word; do printf "%s\\0" "$word"; done > .words\n')
    program.chmod(0o755), (tmp_path / "one.txt").touch(), (tmp_path / "two.txt").touch()

    def words_of(line):
        variables = {"PATH": "/usr/bin:/bin", "ONE": "i", "TWO": "--image i", "ALL": "--image i a b"}
        subprocess.run(["sh", "-c", line], cwd=tmp_path, env=variables, capture_output=True, check=False)
        return (tmp_path / ".words").read_text().split("\0")[:-1]

    return words_of


@pytest.fixture
def marathon(words_of):
    """Returns what the task runs for an app's `cmd`: a script, or words."""

    def marathon(cmd):
        check_stays_inside(call := call_in(MARATHON + cmd), words := words_of(MARATHON + cmd))
        command = arguments.parse(words).command
        return whole_command(call, len(words) - len(command), command) or command

    return marathon


@pytest.mark.parametrize("flags", ["", "--image 'i j' -- ", "--image $ONE ", "$TWO ", "$TWO $NONE -- "])
@pytest.mark.parametrize(
    "script",
    [
        "a && b",
        "a; b > log",
        "a\nb",
        "A=b a",
        'a "$MESOS_SANDBOX/x" ${A:-b c} $((1 + (2 * 3)))',
        "a *.absent $PWD/*.txt; b *.txt",
        "a ~/b",
        "a $ONE $ONE",
        "a http://b?c",
        "a || b | c $(d) `e`",
        "a; b & c",
        "a && (b & c) && { d & e; }",
        "a && if b; then c & fi",
        "a && case b in c) d & ;; esac",
        "a; while b; do c; done",
        "a && b <<END\n&\nEND",
    ],
)
def test_marathons_cmd_goes_whole_to_the_tasks_shell(marathon, flags, script):
    assert marathon(flags + script) == script


@pytest.mark.parametrize("flags", ["", "--image $ONE ", "--image=$ONE ", "$TWO -- "])
def test_a_command_may_start_with_a_variable(marathon, flags):
    assert marathon(flags + "$ONE/run $ONE") == "$ONE/run $ONE"


@pytest.mark.parametrize(
    ("cmd", "words"),
    [
        ("a -L", ["a", "-L"]),
        ("sh -c 'a && $B | c > `d` & *'", ["sh", "-c", "a && $B | c > `d` & *"]),
        (r'a "b > * | c" \$\(d\) \& e#f [ ]', ["a", "b > * | c", "$(d)", "&", "e#f", "[", "]"]),
        ("a \\\n b # c | d\n", ["a", "b"]),
        ("a 2>&1", ["a"]),
        ("$ALL", ["a", "b"]),
        ("--image i", []),
    ],
)
def test_a_plain_cmd_needs_no_shell_in_the_task(marathon, cmd, words):
    assert marathon(cmd) == words


@pytest.mark.parametrize(
    ("cmd", "phrase"),
    [
        ("a < one.txt", "command's <"),
        ("a>b", "command's >"),
        ("a 2>>b && c", "command's 2>>"),
        ("a &> b", "command's &>"),
        ("a <<END\nb\nEND", "command's <<"),
        ("a >&2; b", "command's >&2"),
        ("--image i > b", "command's >"),
        ("a `b c`", "run `b c`"),
        ('a "it\'s $(b ")")"', 'run "it\'s $(b ")")"'),
        ("a ${A:-$(b)}", "run ${A:-$(b)}"),
        ("a \"${A:-'$(b)'}\"", "has run"),
        ("a $((1 + $(echo 2)))", "has run"),
        ("-e A=$(b) a", "run A=$(b)"),
        ("a *.txt", "matched *.txt"),
        ("a [o]ne.txt && b", "matched [o]ne.txt"),
        ("a | b", "command's |"),
        ("a 2>&1 | b", "command's |"),
        ("a &", "command's &"),
        ("a && b | c & d", "command's &"),
        ("a &&\n b & c", "command's &"),
        ("a && (b; c) & d", "command's &"),
        ("a && for b in if done; do c; done & d", "command's &"),
        ("--image i; a", "cannot be told from the executor's flags"),
        ("$ALL && c", "cannot be told from the executor's flags"),
    ],
)
def test_what_the_agents_shell_does_itself_is_refused(marathon, cmd, phrase):
    with pytest.raises(Invalid) as refusal:
        marathon(cmd)
    assert phrase in refusal.value.problem and "sh -c '...'" in refusal.value.remedy


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("./x a $ONE 'b; *' 2>&1;\n", None),
        ("ls ./x $ONE > list; cd . && A=$(echo b) exec ./x --image $(echo i j | tr -d ' ') -- a", None),
        ("./x a http://b?c", None),
        ("./x a $PWD/*.txt", "matched $PWD/*.txt"),
        ("./x --image i a && b", "ended the task's command at '&&'"),
        ("exec ./x $TWO a\nb", "ended the task's command at '\\n'"),
        ('"${PWD}/x" a *.txt', "matched *.txt"),
        ("./x --image i -- a > b", "command's >"),
        ("cd .; > b ./x --image i -- a", "command's >"),
        ("./x a $(echo b)", "run $(echo b)"),
        ("./x a | cat", "command's |"),
        ("./x a & wait", "command's &"),
    ],
)
def test_any_other_line_is_judged_from_its_command_on(words_of, line, phrase):
    words, problem = words_of(line), None
    try:
        check_line(line, "/sandbox/x", words, arguments.parse(words).command)
    except Invalid as refusal:
        problem = refusal.problem
    assert phrase in (problem or "") if phrase else problem is None

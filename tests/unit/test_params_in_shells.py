"""A parameter's value stays text in a shell command, as real dash, bash and busybox sh show."""

import random
import re
import shlex
import shutil
import subprocess

import pytest
from support import need

from executor import documents
from executor.job import sweeps, templates
from executor.job.keys.program import argv_of
from executor.job.model import Job
from executor.job.shell_commands import check_image_entrypoint
from isolators.errors import Invalid

P = "{{params.p}}"
PARTS = [
    *"'\"`$\\;&|<>()*?[]{}#~!=, \t\n\r",
    *("$(touch ran)", "`touch ran`", "; touch ran;", "$HOME", "a[$(touch ran)]", "\nEOF\n", "\\\n", "é✓\x01"),
    *("EOF", "GPUEXEC_END_", "esac", "2", "a", "-n", "{{hostname}}", "{{params.p}}", "{{{"),
]
HARD = 'it\'s "a" $(touch ran) `touch ran`; *  \\n\nEOF\n{{hostname}}'


@pytest.fixture(params=["dash", "bash", "busybox sh"])
def shell(request):
    need(shutil.which(request.param.split()[0]), request.param)
    return request.param.split()


def job_of(**keys):
    return documents.convert(keys, Job, "the job")


def filled(command, **values):
    return templates.for_task(job_of(command=command, params=[values]), {}, "id").command


def output(argv, folder):
    (folder / "a").touch()
    done = subprocess.run(argv, cwd=folder, env={"PATH": "/usr/bin:/bin", "SET": "set"}, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and not (folder / "ran").exists(), argv
    return done.stdout.decode()


class Scripts:
    """Makes random scripts that hold parameters, each with what it must print."""

    def __init__(self, seed):
        self.random, self.documents = random.Random(seed), 0
        self.values = {
            name: "".join(self.random.choices(PARTS, k=size))
            for name, size in (("p", 6), ("q", 1), ("r", seed % 3))
        }

    def param(self):
        name = self.random.choice("pqr")
        return self.random.choice(["{{params.%s}}", "{{ params.%s }}"]) % name, self.values[name]

    def several(self, *kinds):
        parts = [self.random.choice(kinds) for _ in range(self.random.randint(1, 3))]
        return tuple(map("".join, zip(*(part() if callable(part) else part for part in parts), strict=True)))

    def around(self, form, part):
        return form % part[0], part[1]

    def substitution(self, depth):
        script, printed = self.command(depth - 1)
        if self.random.random() < 0.3:
            return "`" + re.sub(r"[`\\$]", r"\\\g<0>", f"{script}echo .") + "`", f"{printed}."
        return f"$( {script}echo .)", f"{printed}."

    def quoted(self, depth, *more):
        kinds = [
            self.param,
            self.param,
            (" ' # ) ", " ' # ) "),
            ("\\$", "$"),
            ("\\\\", "\\"),
            ("${SET}", "set"),
            *more,
        ]
        kinds += [
            lambda: self.around("${UNSET:-%s}", self.param()),
            lambda: self.around("$UNSET%s", self.param()),
        ]
        return self.several(*kinds, *[lambda: self.substitution(depth)] * (2 if depth else 0))

    def literal(self):
        def after_backslash():
            return tuple(f"\\{text}" for text in self.param())

        return self.several(self.param, after_backslash, ('"$SET` ', '"$SET` '), ("$", "$"), ("\n", "\n"))

    def word(self, depth):
        return self.several(
            self.param,
            ("\\'", "'"),
            ("a#", "a#"),
            lambda: self.around("'%s'", self.literal()),
            lambda: self.around('"%s"', self.quoted(depth, ('\\"', '"'))),
            lambda: self.around("${UNSET:-%s}", self.param()),
            lambda: self.around("${UNSET:-'%s'}", self.param()),
        )

    def command(self, depth):
        kind = self.random.randrange(8)
        if kind < 3:
            self.documents += 1
            end = "EOF" + "x" * (self.documents - 1)
            body, printed = self.literal() if kind else self.quoted(depth, ('"', '"'))
            start = [f"<<{end}", f"<<'{end}'", f"<<- \\{end}"][kind]
            return f"cat {start} # it's\n{body}\n{end}\n", f"{printed}\n"
        word, printed = self.word(depth)
        forms = (
            "%s\n",
            "# don't {{params.p}}\n%s # \"\n",
            "case a in b) ;; a) %s;; esac\n",
            "(%s) | cat\n",
            "if :; then %s; fi\n",
        )
        return forms[kind - 3] % f"printf '<%s>' {word}", f"<{printed}>"


@pytest.mark.parametrize("seeds", [range(250), pytest.param(range(250, 6000), marks=pytest.mark.slow)])
def test_any_value_stays_text_anywhere_in_a_script(shell, tmp_path, seeds):
    for seed in seeds:
        script, expected = (scripts := Scripts(seed)).command(depth=2)
        argv = filled([*shell, "-c", script], **scripts.values)
        assert output(argv, tmp_path) == expected, (seed, script, argv)


@pytest.mark.parametrize("value", [HARD, "", "7", "EOF", "a b"])
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f'printf \'<%s>\' {P} ${P} \\{P} "\\{P}" "${P}"', "<V><$V><V><\\V><$V>"),
        (f"printf '<%s>' {P}>out; cat out", "<V>"),
        (f'x={P}; y=a$x; printf \'<%s>\' "$x" "${{y%{P}}}"', "<V><a>"),
        (f"for x in {P} b; do printf '<%s>' \"$x\"; done", "<V><b>"),
        (f"case {P} in {P}) echo same;; esac", "same\n"),
        (
            f"cat <<A; cat <<-'EOF'\n{P}\nA\n\t{P}\n\t$x\\\n\tEOF\nprintf '%s %s\\n' $((1 << 2)) '{P}'",
            "V\nV\n$x\\\n4 V\n",
        ),
        (f'env -i sh -c \'printf "<%s>" {P} "$1"\' sh {P}', "<V><V>"),
        (f"sh -ec \"printf '<%s>' '{P}'\"", "<V>"),
        (f'printf "<%s>" "`printf %s. \\"{P}\\"`"', "<V.>"),
        (f"printf '<%s>' eval {P} | cat", "<eval><V>"),
    ],
)
def test_places_that_need_care(shell, tmp_path, script, expected, value):
    assert output([*shell, "-c", filled(script, p=value)], tmp_path) == expected.replace("V", value)


@pytest.mark.parametrize(
    "before",
    [
        "sh -c",
        "/bin/bash -euo pipefail -c",
        "bash --norc -c -e",
        "env A=1 timeout 9 dash -ec --",
        "{{params.shell}} -c",
        "flock a -c",
    ],
)
def test_a_script_among_a_commands_words_is_found_and_its_arguments_are_left_alone(tmp_path, before):
    more = [] if "flock" in before else ["sh", P]
    argv = filled([*before.split(), f'printf "<%s>" {P} "$@"', *more], p=HARD, shell="sh")
    assert output(argv, tmp_path) == f"<{HARD}>" * (2 if more else 1)


def test_every_command_of_a_job_is_filled_alike_by_run_and_by_submit(tmp_path):
    script = f"printf '<%s>' {P} {{{{instance}}}}"
    keys = {"params": [{"p": HARD}], "env": {"A": P}, "health_check": {"command": script}}
    processes = [{"name": "a", "command": script}, {"name": "b", "command": ["printf", "<%s>", P, "0"]}]
    for job in job_of(processes=processes, **keys), job_of(entrypoint=["sh", "-c"], command=[script], **keys):
        sent = documents.plain(templates.for_executor(job, sweeps.values_of(job.params, 0)))
        for bound in templates.for_task(job, {}, "id"), templates.for_task(job_of(**sent), {}, "id"):
            commands = [p.command for p in bound.processes] or [(*bound.entrypoint, *bound.command)]
            for command in *commands, bound.health_check.command:
                assert output(argv_of(command), tmp_path) == f"<{HARD}><0>"
            assert bound.env == {"A": HARD, "GPUEXEC_PARAM_P": HARD}


@pytest.mark.parametrize(
    ("command", "place"),
    [
        (f"echo $(({P} * 2))", "arithmetic"),
        (f"for ((i = 0; i < {P}; i++)); do :; done", "arithmetic"),
        (f"[[ a && {P} -gt 1 ]]", "arithmetic"),
        (f"list[{P}]=1", "arithmetic"),
        (f"cat <<EOF\n$[{P}]\nEOF", "arithmetic"),
        (f"echo ${{A:{P}}}", "an offset"),
        (f"echo $'{P}'", "different ways"),
        (f"cat <<{P}\n{P}\necho {P}", "delimiter"),
        (f"if :; then A=1 eval 'echo {P}'; fi", "eval"),
        (f"trap 'echo {P}' EXIT", "trap"),
        (f"sudo ssh host echo {P}", "ssh"),
        (["ssh", "host", "echo", P], "ssh"),
        (["fish", "-c", f"echo {P}"], "fish"),
        (f'bash -c "cd $HOME; echo {P}"', "puts together for bash"),
        (f"echo echo {P} | cat |\n sh", "input that another shell runs"),
        (f"bash <<<'echo {P}'", "input that another shell runs"),
        (f"cat <<'EOF' | sh -s a\necho {P}\nEOF", "here-document that another shell runs"),
    ],
)
def test_where_a_value_would_be_code_only_a_plain_word_is_taken(command, place):
    with pytest.raises(Invalid, match=f"params.p}}}} stands .*{place}.*GPUEXEC_PARAM_P"):
        filled(command, p="a; b")
    assert "12" in str(filled(command, p="12"))


def test_plain_words_are_written_as_they_are():
    script = (
        f"python train.py --lr={P} > 'out/{P}.log'; echo $(({P} * 2)) {{1..{P}}} ${{A[{P}]}} {{{{other}}}}"
    )
    assert filled(script, p="3") == script.replace(P, "3")
    assert filled(["python", "-c", P, "eval", P], p=HARD) == ("python", "-c", HARD, "eval", HARD)


@pytest.mark.parametrize(
    ("script", "value", "phrase"),
    [
        ("# {{\nparams.p}}", "a; b", "on one line"),
        ("$(" * 5000 + P, "a", "nests too deep"),
        (f"echo {P}", "'" * 100_000, "128 KiB"),
    ],
    ids=["split", "deep", "long"],
)
def test_what_cannot_be_filled_is_refused(script, value, phrase):
    with pytest.raises(Invalid, match=phrase):
        filled(script, p=value)


def test_a_broken_script_is_left_for_the_shell_to_refuse():
    pieces = [*PARTS[:24], P, P, "<<", "${", "$(", "$((", "case ", "sh -c ", "E"]
    for seed in range(2000):
        script = "x " + "".join(random.Random(seed).choices(pieces, k=12))
        try:
            result = filled(script, p="a; b")
        except Invalid:
            continue
        assert (
            "a; b" not in result.replace(f"export gpuexec_param_p={shlex.quote('a; b')}", "")
            or "sh -c" in script
        )


def test_a_value_that_an_images_entrypoint_would_run_is_refused():
    env = {"GPUEXEC_PARAM_P": "a; b", "GPUEXEC_PARAM_N": "1"}
    with pytest.raises(Invalid, match="ENTRYPOINT has bash run the command"):
        check_image_entrypoint(["/bin/bash", "-c"], ["echo a; b"], env)
    check_image_entrypoint(["/bin/bash", "-c"], ["echo 1"], env)
    check_image_entrypoint(["tini", "--"], argv_of(filled(f"echo {P}", p="a; b")), env)

import shlex
import shutil
import subprocess

import pytest
from support import need
from support.host import BIN

from executor.cli.completion import script_for
from executor.cli.main import every_parser
from executor.cli.printing.examples import EXAMPLES

# Each prints what its shell offers at the end of the line that is its argument.
COMPLETERS = {
    "bash": """source ./_gpuexec; COMP_LINE=$1 COMP_POINT=${#1}; read -ra COMP_WORDS <<<"$1"
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); [[ $(complete -p gpuexec) =~ -F\\ ([^ ]+) ]]
        "${BASH_REMATCH[1]}" 2>/dev/null; echo "${COMPREPLY[@]}" """,
    "fish": "source ./_gpuexec; complete -C $argv[2]",
    # zsh completes only on a terminal. After the tab, the line is made an argument of echo.
    "zsh": r"""zmodload zsh/zpty; zpty shell zsh -f
        zpty -w shell 'bindkey -e; fpath+=$PWD; autoload compinit; compinit -uD; echo RE""ADY'
        zpty -r shell said '*READY*'; zpty -w shell "$1"$'\t\C-aecho \C-e EN""D'
        zpty -r shell said '*END*'; zpty -d shell; echo $said""",
}


@pytest.mark.parametrize("shell", COMPLETERS)
def test_a_real_shell_completes_commands_flags_and_files(shell, tmp_path):
    need(shutil.which(shell), shell)
    (tmp_path / "_gpuexec").write_text(script_for(shell))
    (tmp_path / "train.toml").touch()
    for line, word in (
        ("gpuexec doc", "doctor"),
        ("gpuexec config di", "diff"),
        ("gpuexec run --dry", "--dry-run"),
        ("gpuexec run --config tra", "train.toml"),
        ("gpuexec run --volume tra", "train.toml"),
        ("gpuexec run tra", "train.toml"),
    ):
        said = subprocess.check_output([shell, "-c", COMPLETERS[shell], shell, line], cwd=tmp_path, text=True)
        assert word in said.split(), said


def test_each_example_parses_as_the_command_that_it_is_for():
    top = every_parser()[0]
    for command, lines in EXAMPLES.items():
        for line in lines:
            words = shlex.split(line.partition(" > ")[0].replace(" -- ", " # "), comments=True)
            top.parse_args(words[1:])
            assert set(command.split()) <= set(words)


def test_help_ends_with_the_examples():
    shown = subprocess.check_output([BIN / "gpuexec", "image", "rm", "--help"], text=True)
    assert shown.endswith("\nexamples:\n  gpuexec image rm ubuntu:24.04\n")

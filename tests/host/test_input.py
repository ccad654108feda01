"""A task takes standard input only with -i, and takes no more of a file than it reads."""

import pytest
from support import assert_refused
from support.images import put

LOOP = 'while read -r line; do gpuexec {} sh -c "$0" "$line"; done'


@pytest.mark.parametrize("source", ["exec < lines;", "cat lines |"])
@pytest.mark.parametrize("flags", ["", "-t"])
def test_a_loop_keeps_its_input_from_a_task_that_has_no_i(host, rootfs, source, flags):
    put(host.folder, "lines", "a\nb\nc\n")
    script = "[ -t 0 ] || cat; echo $0"
    assert host.output(
        "sh", "-c", f"{source} {LOOP.format(f'run {flags} {rootfs}')}", script
    ).split() == list("abc")


def test_with_i_a_file_is_consumed_only_as_far_as_it_is_read(host, rootfs, runtime):
    put(host.folder, "lines", "a\nb\nc\nd\n")
    task = host.start(rootfs, "--name=entered")
    for words in (f"run -i {rootfs}", "exec -i entered"):
        said = host.output("sh", "-c", f"{LOOP.format(words)} < lines", "read next; echo $0$next")
        assert said.split() == ["ab", "cd"]
    task.communicate("\n")


def test_a_command_that_is_run_again_reads_on_in_a_large_file(host, rootfs):
    host.sh("seq 100000 > lines")
    flags = f"-i --restart on-failure:1 {rootfs}"
    said = host.sh(f"{{ gpuexec run {flags} sh -c 'read n; echo $n; [ $n = 2 ]'; wc -l; }} < lines")
    assert said.split() == ["1", "2", "99998"]


def test_input_is_refused_for_a_job_of_several_processes(host, folder):
    job = put(folder, "job.yaml", "processes: [{name: a, command: cat}]")
    assert_refused(host.gpuexec("run", "-i", job, input="1\n"), "single command", "exec -it", code=2)


@pytest.mark.parametrize("words", ["run --rm -it {}", "run -it --init=false {}", "exec -it entered"])
def test_the_end_of_the_input_reaches_a_terminal(host, rootfs, words):
    task, command = host.start(rootfs, "--name=entered"), f"gpuexec {words.format(rootfs)}"
    counted = "sh -c 'echo bytes=$(wc -c),$(wc -c).'"
    for source, count in ("seq 3", 6), ("printf unfinished", 10), ("true", 0), ("seq 20000", 108894):
        assert f"bytes={count},0." in host.sh(f"{source} | {command} {counted}")
    assert "got 42" in host.sh(f"echo 'echo got $((6 * 7))' > lines; {command} sh < lines")
    assert "got 42" in host.sh(f"printf 'echo got $((6 * 7))' | {command} sh")
    task.communicate("\n")

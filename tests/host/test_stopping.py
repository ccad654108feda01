"""Who gets the stop signal and the signals that are passed on, in every backend."""

import json
from signal import SIGINT, SIGTERM, SIGUSR1

import pytest
from support import assert_refused, eventually, images
from support.images import put
from support.trainer import build_trainer

EVERYWHERE = pytest.mark.parametrize(
    "start", ["crun", "runc", "docker", "host", "rootless crun", "rootless runc"], indirect=True
)
# The host's shell is dash, and the image's is busybox.
BOTH_SHELLS = pytest.mark.parametrize("start", ["crun", "host"], indirect=True)


@pytest.fixture(scope="module", autouse=True)
def user(_shared_host):
    return _shared_host.as_user(4321)


@pytest.fixture(scope="module")
def image(workspace, base_layer):
    return images.docker_archive(workspace / "stopping.tar", [base_layer])


@pytest.fixture
def start(request, user, image, rootfs, workspace, folder):
    """Starts a job that has `trainer` on its PATH, and returns once that many are ready."""
    kind, programs = getattr(request, "param", "crun"), build_trainer(workspace).parent
    if kind == "docker":
        request.getfixturevalue("shared_dockerd")
    host = request.getfixturevalue("host")
    if kind != "host":
        host.configure(f'runtime.{"backend" if kind == "docker" else "program"} = "{kind.split()[-1]}"')
    caller = user if "rootless" in kind else host
    usual = {"name": folder.name, "kill_grace": 600, "env": {"PATH": f"{programs}:/usr/bin:/bin"}}
    if kind != "host":
        usual |= {"image": str(image if caller is user else rootfs), "volumes": [f"{programs}:{programs}:ro"]}

    def start(*flags, ready=1, **keys):
        task = caller.spawn("gpuexec", "run", put(folder, "job.json", json.dumps(usual | keys)), *flags)
        for _ in range(ready):
            assert task.stdout.readline().startswith("ready"), task.stderr.read()
        task.order = lambda *flags: caller.output("gpuexec", "kill", *flags, folder.name)
        return task

    return start


def said(task):
    """Its exit code, and the rest of its output in order of the alphabet."""
    return task.wait(60), sorted(task.stdout.read().splitlines())


def saved_after(number, trainers=1):
    return ["saved"] * trainers + [f"signal {number:d}"] * trainers


@EVERYWHERE
@pytest.mark.slow
def test_the_stop_signal_reaches_each_orphan_once_and_no_worker(start):
    """A daemon, and behind two shells a trainer whose first thread has exited."""
    task = start(command="(setsid trainer &); sh -c 'trainer threaded; echo no'; echo no", ready=2)
    task.terminate()
    assert said(task) == (143, saved_after(SIGTERM, 2))


@EVERYWHERE
def test_a_signal_that_is_passed_on_reaches_the_command_alone(start):
    task = start(command=["trainer", "threaded"])
    task.order("-s", "USR1")
    assert said(task) == (0, saved_after(SIGUSR1))


def test_a_second_stop_sends_no_second_signal(start):
    task = start(command=["trainer", "threaded"])
    task.terminate(), task.order()
    assert said(task) == (0, saved_after(SIGTERM))


def test_each_of_several_processes_gets_it_at_its_top(start):
    processes = [{"name": "a", "command": ["trainer"]}, {"name": "b", "command": "trainer; echo no"}]
    task = start(processes=processes, ready=2)
    task.order()
    assert said(task) == (143, saved_after(SIGTERM, 2))


def test_a_child_is_left_to_its_parent_until_that_dies(start):
    """The command lives on, so nothing but the search can find the orphan."""
    script = "trap 'sleep 0.7; echo now; kill $!; sleep 2; exit 0' TERM; sh -c 'trainer; echo no' & wait"
    task = start(command=script)
    task.terminate()
    assert (task.wait(60), task.stdout.read()) == (0, "now\nsignal 15\nsaved\n")


def test_orphans_have_only_what_is_left_of_the_grace(start):
    task = start(command="(trap '' TERM; echo ready; sleep 1000); echo no", kill_grace="300ms")
    task.terminate()
    assert said(task) == (143, [])


def test_a_stop_does_not_wait_for_what_exec_has_started(start, host, folder):
    task = start(command=["trainer"])
    guest = host.spawn("gpuexec", "exec", folder.name, "sh", "-c", "trap '' TERM; echo in; sleep 1000")
    assert guest.stdout.readline() == "in\n"
    task.terminate()
    assert (said(task), guest.wait()) == ((0, saved_after(SIGTERM)), 137)


def test_stop_all_reaches_the_workers_too(start):
    task = start("--stop-all", command=["trainer"])
    task.terminate()
    assert said(task) == (1, ["lost its workers", "signal 15"])


@BOTH_SHELLS
def test_a_wrapping_shell_stands_aside_for_its_program(start):
    task = start(command="trainer | cat; echo next")
    task.send_signal(SIGUSR1)
    assert said(task) == (0, ["next", *saved_after(SIGUSR1)])


@BOTH_SHELLS
def test_ctrl_c_reaches_a_wrapping_shell_and_its_program(start):
    task = start(command="trainer; sleep 1000")
    task.send_signal(SIGINT)
    assert said(task) == (130, saved_after(SIGINT))


def test_a_signal_that_no_program_is_ready_for_ends_the_command(start):
    task = start(command="echo ready; sleep 1000; echo no")
    task.send_signal(SIGUSR1)
    assert said(task) == (128 + SIGUSR1, [])


def test_sigkill_reaches_everything(start, host):
    daemon = {
        "name": "a",
        "command": "(setsid trainer &); sleep 1000",
        "max_failures": 0,
        "min_duration": "1h",
    }
    task = start(processes=[daemon])
    task.order("-s", "KILL")
    eventually(lambda: "trainer " not in host.processes().values())
    # A trainer that SIGKILL had missed would have said that it got the stop signal.
    assert said(task) == (137, [])


@BOTH_SHELLS
@pytest.mark.slow
def test_a_warning_comes_ahead_of_the_deadline(start):
    task = start("--deadline=1h", "--warn-signal=USR1@59m58s", command="trainer; echo next")
    assert said(task) == (0, ["next", *saved_after(SIGUSR1)])


def test_a_warning_with_no_deadline_is_refused(host, rootfs):
    assert_refused(host.run(rootfs, ":", "--warn-signal=USR1@2m"), "no deadline", code=2)

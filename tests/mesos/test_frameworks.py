"""The TaskInfos of Marathon, Singularity, Chronos and Cook, on a real agent in both deployments."""

import base64
import os
import pwd
import shutil
import tarfile

import pytest
from support import DRIVER, LIB64, images
from support.cluster import docker_image
from support.host import BIN
from support.images import put

REPORT = """nvidia-smi -L; echo "got $1 $FOO $PORT0 $(cat unpacked/in) $(cat data/file /abs/file | tr -d '\\n')"
echo more >> unpacked/in && mv report.sh renamed && echo files are its own
touch data/new /abs/new 2>/dev/null || echo volumes are read-only
"""
VARIABLES = {"FOO": "{{hostname}}", "PORT0": "31005"}
OWN_IMAGE = {"mesos": {"image": docker_image("gpuexec")}}
HOST_ROOT = {"host_path": "/", "container_path": "/host", "mode": "RW"}
TOKEN = "MESOS_EXECUTOR_AUTHENTICATION_TOKEN"


@pytest.fixture(params=[False, True], ids=["on-host", "own-rootfs"])
def send(request, framework, folder, base_layer):
    """Launches a form, which is given the executor's path and the flag for an image that Mesos fetches."""
    put(folder, "data/file", "w"), put(folder, "unpacked/in", "packed")
    with tarfile.open(folder / "bundle.tgz", "w:gz") as tar:
        tar.add(folder / "unpacked", "unpacked")
    image = images.docker_archive(folder / "app.tar", [base_layer])
    fetched = [{"value": str(put(folder, "report.sh", REPORT))}, {"value": f"file://{folder}/bundle.tgz"}]
    mounts = [{"host_path": f"{folder}/data", "container_path": "data", "mode": "RO"}]
    # On the host's filesystem, Mesos mounts only where a folder exists.
    (absolute := folder / "abs").mkdir()
    mounts.append(mounts[0] | {"container_path": str(absolute)})
    put(folder, "report.sh", REPORT.replace("/abs/", f"{absolute}/"))
    program = (
        "/usr/local/bin/gpuexec-executor" if request.param else shutil.copy(BIN / "gpuexec-executor", folder)
    )

    def send(form, variables=(), uris=(), **options):
        command, data = form(program, "--image ./app.tar")
        own = OWN_IMAGE if request.param else {}
        return framework.launch_as_sent(
            command,
            data,
            variables=VARIABLES | dict(variables),
            container={"volumes": mounts, **own},
            uris=[*fetched, {"value": str(image), "extract": False}, *uris],
            **options,
        )

    send.own_rootfs = request.param
    return send


def marathon(cmd):
    return lambda x, image: (f"chmod ug+rx '{x}' && exec '{x}' {image} {cmd}", None)


def singularity_data(cmd, **more):
    lists = {"embeddedArtifacts": [], "externalArtifacts": [], "s3Artifacts": [], "successfulExitCodes": []}
    return lambda x, image: (f"{x} {image}", {"cmd": cmd, "extraCmdLineArgs": [], **lists, **more})


FORMS = {
    "marathon": (marathon("sh report.sh --image"), {"MARATHON_APP_ID": "/app"}),
    "singularity": (lambda x, image: (f"{x} {image}", "sh report.sh --image"), {}),
    "singularity-data": (singularity_data("sh report.sh", extraCmdLineArgs=["--image"]), {}),
    "chronos": (lambda x, image: (x, f"{image}|sh report.sh --image"), {"CHRONOS_JOB_NAME": "job"}),
    "cook": (lambda x, image: (f"{x} {image}", {"command": "sh report.sh --image"}), {"COOK_JOB_UUID": "1"}),
}


@pytest.mark.parametrize("name", FORMS)
def test_its_ordinary_gpu_task_runs_with_all_that_it_declared(send, name):
    task = send(*FORMS[name], gpus=1)
    task.until("TASK_FINISHED")
    output = task.read("stdout")
    assert "got --image {{hostname}} 31005 packed ww\nfiles are its own\nvolumes are read-only\n" in output
    assert output.count("GPU-5151") == 1
    assert task.read("sandbox/unpacked/in") == "packedmore\n"
    assert [update.executor_id.value for update in task.updates] == [task.id] * 3


def test_with_no_image_it_has_the_same_and_nothing_of_ours(cluster, send, folder):
    config = put(folder, "agent.toml", "history = 50")
    script = (
        "read a < data/file; read b < unpacked/in; echo $a $b $MESOS_SANDBOX/* $MESOS_SANDBOX/.[a-z]*; export"
    )
    task = send(
        lambda x, _: (
            f"{TOKEN}=hunter2 {x} --config agent.toml",
            f"cd $MESOS_SANDBOX; {script}".replace("$MESOS_SANDBOX/", ""),
        ),
        {"GPUEXEC_NOTE": "hunter2", "LIBPROCESS_SSL_KEY_FILE": "hunter2"},
        [{"value": str(config)}],
    )
    task.until("TASK_FINISHED")
    output = task.read("stdout")
    assert "w packed app.tar bundle.tgz data report.sh unpacked .[a-z]*\n" in output
    assert "PORT0='31005'" in output and "hunter2" not in output and "MESOS_AGENT" not in output


def test_marathons_whole_cmd_runs_in_the_task(send):
    task = send(marathon('A=1 true && cat "$MESOS_SANDBOX/data/file"; echo " $NVIDIA_VISIBLE_DEVICES"'))
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("w void\n")


def test_marathons_later_commands_see_the_tasks_files(send):
    task = send(
        marathon("true && echo unpacked/* /usr/bin/gpuexec-si? && echo `echo a` | cat > made; cat made")
    )
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("unpacked/in /usr/bin/gpuexec-si?\na\n")


@pytest.mark.parametrize("start", ["chmod ug+rx '{x}' && exec '{x}'", "{x} --"], ids=["marathon", "other"])
@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("echo a > made", "has applied the command's >"),
        ("echo $(echo a)", "has run $(echo a)"),
        ("true | cat; touch {folder}/outside", "follows the command's |"),
        ("echo /etc/pass*", "has matched /etc/pass*"),
        ("true | sleep 1000", "follows the command's |"),
        ("true & sleep 1000; touch {folder}/outside", "follows the command's &"),
    ],
)
def test_a_command_that_the_agents_shell_acts_on_fails_and_that_shell_ends(
    cluster, framework, folder, start, command, phrase
):
    x = shutil.copy(BIN / "gpuexec-executor", folder)
    task = framework.launch_as_sent(f"{start} {command}".format(x=x, folder=folder))
    last = task.until("TASK_FAILED")
    assert phrase in last.message and "sh -c '...'" in last.message and last.label("cause") == "invalid"
    cluster.wait_until_idle()
    assert "TASK_RUNNING" not in task.states and not (folder / "outside").exists()


def test_the_agents_shell_never_runs_the_second_of_two_commands(cluster, framework, folder):
    task = framework.launch_as_sent(f"{BIN}/gpuexec-executor -- true; touch {folder}/outside")
    assert "has ended the task's command at ';'" in task.until("TASK_FAILED").message
    cluster.wait_until_idle()
    assert not (folder / "outside").exists()


def test_a_loop_fails_before_the_executor_starts_and_runs_once_it_is_quoted(send):
    loop = "for n in 1 2; do echo $n; done"
    assert "Executor terminated" in (task := send(marathon(loop))).until("TASK_FAILED").message
    assert "syntax error" in task.read("stderr").lower()
    (task := send(marathon(f"sh -c '{loop}'"))).until("TASK_FINISHED")
    assert task.read("stdout").endswith("1\n2\n")


def test_a_line_that_holds_no_command_is_the_operators_own(cluster, framework, folder):
    task = framework.launch_as_sent(f"{BIN}/gpuexec-executor -e A=$(echo b) | cat > {folder}/log", "echo $A")
    task.until("TASK_FINISHED"), cluster.wait_until_idle()
    assert (folder / "log").read_text() == "b\n"


def test_singularitys_exit_codes_user_and_grace(send):
    task = send(singularity_data("id -un; rm unpacked/in && exit 3", successfulExitCodes=[3], user="alice"))
    assert task.until("TASK_FINISHED").label("exit_code") == "3" and "alice\n" in task.read("stdout")
    send(singularity_data("true", successfulExitCodes=[3])).until("TASK_FAILED")


@pytest.mark.parametrize("how", ["neither", "flag", "key"])
def test_our_own_job_inherits_only_when_asked(framework, folder, how):
    job = {"command": "echo [$FOO] *"} | ({"inherit": True} if how == "key" else {})
    task = framework.launch_as_sent(
        f"{BIN}/gpuexec-executor {'--inherit' * (how == 'flag')}",
        job,
        variables={"FOO": "bar"},
        uris=[{"value": str(put(folder, "fetched"))}],
    )
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("[] output\n" if how == "neither" else "[bar] fetched output\n")


@pytest.mark.parametrize(
    ("flags", "data", "phrase"),
    [
        ("--imgae x -- true", None, "the flag --imgae, which is not known"),
        ("--memory lots true", None, "lots"),
        ("--image", None, "expected one argument"),
        ("true", "true", "both the executor's arguments and TaskInfo.data hold a command"),
        ("", "-av|true", "-av"),
        ("", "--config /dev/null|true", "the flag --config"),
        ("", "--env-file /etc/passwd|true", "reads none of its host's"),
        ("", "--file ../latest/gpuexec.log|true", "reads none of its host's"),
        ("", "--secret A=file:/etc/passwd|true", "reads none of its host's"),
        ("", "--secret MESOS_AGENT_ENDPOINT|true", "which is not set"),
        ("", {"cmd": "true", "s3Artifacts": [{"name": "a"}]}, "s3Artifacts"),
        ("", '"command": "true"}', "not valid JSON"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(framework, flags, data, phrase):
    task = framework.launch_as_sent(f"{BIN}/gpuexec-executor {flags}", data)
    last = task.until("TASK_FAILED")
    assert phrase in last.message and last.label("cause") == "invalid"
    assert "TASK_RUNNING" not in task.states


def test_flags_that_are_not_known_still_do_not_stop_a_job_of_ours(framework):
    task = framework.launch_as_sent(f"{BIN}/gpuexec-executor --old value -e A=b", {"command": "echo $A"})
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("b\n") and "are ignored: --old value" in task.read("stderr")


def test_flags_read_the_tasks_own_files_and_secrets_stay_masked(framework, folder):
    secret = {
        "type": "SECRET",
        "secret": {"type": "VALUE", "value": {"data": base64.b64encode(b"hunter2").decode()}},
    }
    task = framework.launch_as_sent(
        f"{BIN}/gpuexec-executor",
        "--env-file vars|echo $A $KEY >&2; exit 1",
        variables={"KEY": secret},
        uris=[{"value": str(put(folder, "vars", "A=b\r\n"))}],
    )
    assert task.until("TASK_FAILED").message.endswith("b ***")
    assert "b hunter2" in task.read("stderr")


def test_a_fetched_folder_may_be_called_sandbox_and_a_volume_may_lie_in_another(framework, folder):
    put(folder, "data/file", "mounted\n")
    uris = [
        {"value": str(put(folder, "f", "fetched\n")), "output_file": path} for path in ("sandbox/f", "a/f")
    ]
    task = framework.launch_as_sent(
        f"{BIN}/gpuexec-executor cat sandbox/f a/f a/b/file",
        container={"volumes": [{"host_path": f"{folder}/data", "container_path": "a/b", "mode": "RW"}]},
        uris=uris,
    )
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("fetched\nfetched\nmounted\n")


def test_a_trainer_in_marathons_form_saves_when_killed_and_resumes(framework, folder, base_layer):
    trainer = """sleep 1000 & worker=$!
trap 'sleep 0.2; grep -q "^State:.S" /proc/$worker/status && echo $((step + 1)) > saved/step; exit' TERM
step=$(cat saved/step); echo "from step $step"; wait"""
    put(folder, "saved/step", "0")
    image, x = (
        images.docker_archive(folder / "app.tar", [base_layer]),
        shutil.copy(BIN / "gpuexec-executor", folder),
    )
    for step in range(2):
        task = framework.launch_as_sent(
            f"chmod ug+rx '{x}' && exec '{x}' --image app.tar cd . && sh train.sh",
            container={
                "volumes": [{"host_path": f"{folder}/saved", "container_path": "saved", "mode": "RW"}]
            },
            uris=[{"value": str(put(folder, "train.sh", trainer))}, {"value": str(image), "extract": False}],
            gpus=1,
        )
        task.wait_for_output(f"from step {step}"), task.kill(grace=60), task.until("TASK_KILLED")
    assert (folder / "saved/step").read_text() == "2\n"


@pytest.mark.parametrize("own_rootfs", [False, True], ids=["on-host", "own-rootfs"])
def test_an_ordinary_users_executor_runs_its_task_inside_the_agents_devices_cgroup(
    cluster, framework, folder, base_layer, own_rootfs
):
    user = pwd.getpwnam("nobody")
    cluster.host.as_user(user.pw_uid)
    image = images.docker_archive(folder / "app.tar", [base_layer])
    task = framework.launch_as_sent(
        f"{'' if own_rootfs else f'{BIN}/'}gpuexec-executor --image app.tar",
        "probe cuda; probe load libnvidia-nvvm.so.4; echo is $(id -u) $(id -un) $(id -g); touch made",
        container=OWN_IMAGE | {"volumes": [HOST_ROOT]} if own_rootfs else None,
        uris=[{"value": str(image), "extract": False}],
        user="nobody",
        gpus=1,
    )
    task.until("TASK_FINISHED")
    assert "error=0 devices=1\n" in task.read("stdout")
    assert f"{LIB64}/libnvidia-nvvm.so.4 {DRIVER}" in task.read("stdout")
    assert f"is {user.pw_uid} nobody {user.pw_gid}\n" in task.read("stdout")
    assert os.stat(task.sandbox / "sandbox/made").st_uid == user.pw_uid
    assert "leases and quarantine" in task.until("TASK_RUNNING").message


@pytest.mark.parametrize(("flags", "uid"), [("", 65534), ("--user 7", 7)])
def test_the_frameworks_user_overrides_the_images_and_the_jobs_overrides_both(
    cluster, framework, folder, base_layer, flags, uid
):
    cluster.host.as_user(65534)
    image = images.docker_archive(folder / "app.tar", [base_layer], {"User": "alice"})
    task = framework.launch_as_sent(
        f"{BIN}/gpuexec-executor --image app.tar {flags} id -u",
        uris=[{"value": str(image), "extract": False}],
        user="nobody",
    )
    task.until("TASK_FINISHED")
    assert task.read("stdout").split()[-1] == str(uid)


def test_an_ordinary_user_in_an_image_is_told_of_the_volume_that_it_needs(framework):
    task = framework.launch_as_sent("gpuexec-executor true", container=OWN_IMAGE, user="nobody")
    assert "the host's / as a writable volume at /host" in task.until("TASK_FAILED").message


def test_only_the_executors_own_flags_may_name_an_image_on_the_host(framework, rootfs):
    program = BIN / "gpuexec-executor"
    framework.launch_as_sent(f"{program} --image {rootfs} -- true", None).until("TASK_FINISHED")
    in_the_payload = framework.launch_as_sent(
        str(program), f"--image {rootfs}|true", variables={"CHRONOS_JOB_NAME": "j"}
    )
    assert "policy.host_paths" in in_the_payload.until().message

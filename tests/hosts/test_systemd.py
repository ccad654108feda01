"""gpuexec in systemd's units, and beside its automounts."""

import itertools

import pytest

IMAGE = "/var/tmp/image"
MAKE_IMAGE = f"""[ -d {IMAGE} ] || {{ mkdir -p {IMAGE}/bin; cp /usr/bin/busybox {IMAGE}/bin
    chroot {IMAGE} /bin/busybox --install -s /bin; }}"""
_numbers = itertools.count()


class Unit:
    """A service whose task runs a script, in a folder that the test can see too."""

    def __init__(self, machine, properties, flags, script):
        self.machine, self.name = machine, f"task-{next(_numbers)}.service"
        self.folder = folder = f"/var/tmp/{self.name}"
        self.cgroup = f"/sys/fs/cgroup/system.slice/{self.name}"
        machine.sh(f"""{MAKE_IMAGE}; mkdir {folder}; cat > {folder}/script <<'EOF'\n{script}\nEOF
            systemd-run -q -u {self.name} {properties} -p StandardError=file:{folder}/log -- \
                gpuexec run --image {IMAGE} -v {folder}:/o -w /o --kill-grace 10m {flags} -- sh script""")
        self.wait_for("up")

    def wait_for(self, name):
        self.machine.sh(f"""cd {self.folder}; until [ -e {name} ]; do
            systemctl -q is-active {self.name} || {{ cat log; exit 1; }}; sleep 1; done""")

    def read(self, name):
        return self.machine.sh(f"cat {self.folder}/{name}")

    def stop(self):
        """Returns the cgroups of tasks that are left."""
        return self.machine.sh(f"systemctl stop {self.name}; find /sys/fs/cgroup -name 'gpuexec-*'")


SAVES = "trap 'echo signal >> story' TERM; mkfifo idle; exec 3<>idle; : > up; read _ <&3\nfor n in 1 2 3; do read -t 1 _ <&3; done; echo saved >> story"


@pytest.mark.parametrize("init", ["catatonit", "tini-static"])
@pytest.mark.parametrize("program", ["crun", "runc"])
@pytest.mark.parametrize("properties", ["", "-p Delegate=yes", "-p KillMode=mixed"])
def test_systemctl_stop_gives_the_grace_and_one_signal(debian13, init, program, properties):
    (debian13.shared / "stop.toml").write_text(f'runtime = {{init = "{init}", program = "{program}"}}')
    unit = Unit(debian13, properties, "--config /shared/stop.toml", SAVES)
    assert unit.stop() == ""
    assert unit.read("story").split() == ["signal", "saved"]


def test_a_wrapping_shell_dies_of_the_stop_and_its_program_still_saves(debian13):
    unit = Unit(debian13, "", "", f"cat > inner <<'END'\n{SAVES}\nEND\nsh inner; echo uploaded >> story")
    unit.stop()
    assert unit.read("story").split() == ["signal", "saved"]


def limits_of_the_task(unit):
    """The cgroup above the task's own, and then the limits of both."""
    script = (
        """cd $(find /sys/fs/cgroup -path '*/gpuexec-*/task')/..; pwd; cat memory.max task/{cpu,pids}.max"""
    )
    before = unit.machine.sh(script)
    # Either has systemd write each slice's controllers again.
    unit.machine.sh("systemctl daemon-reload; systemd-run -q --wait -p CPUQuota=50% true")
    assert unit.machine.sh(script) == before
    return before.splitlines()


FILLS_MEMORY = ": > up; until [ -e go ]; do sleep 1; done; dd if=/dev/zero of=/dev/null bs=300M count=1; echo $? > code; sleep 1000"
LIMITED = "-p MemoryMax=200M -p MemorySwapMax=0", "--cpus 1.5 --pids-limit 50"


def is_killed_for_memory(unit):
    unit.machine.sh(f"touch {unit.folder}/go")
    unit.wait_for("code")
    return unit.read("code") == "137\n"


def test_a_task_with_limits_stays_under_those_of_a_delegated_unit(debian13_vm):
    unit = Unit(debian13_vm, f"-p Delegate=yes {LIMITED[0]}", LIMITED[1], FILLS_MEMORY)
    where, *limits = limits_of_the_task(unit)
    assert where.startswith(f"{unit.cgroup}/gpuexec-") and limits == ["max", "150000 100000", "52"]
    assert is_killed_for_memory(unit)
    assert (unit.stop(), "warning" in unit.read("log")) == ("", False)


def test_beside_any_other_unit_it_gets_a_copy_of_them_and_a_warning(debian13_vm):
    unit = Unit(debian13_vm, f"-p IPAddressDeny=any {LIMITED[0]}", LIMITED[1], FILLS_MEMORY)
    where, *limits = limits_of_the_task(unit)
    assert where.startswith("/sys/fs/cgroup/system.slice/gpuexec-")
    assert limits == [str(200 << 20), "150000 100000", "52"]
    assert is_killed_for_memory(unit)
    assert unit.stop() == ""
    assert (
        f"runs beside the cgroup {unit.name}, and has a separate copy of its memory.max, memory.swap.max and is "
        "not under the network rules there. Give its systemd unit Delegate=yes."
    ) in unit.read("log")


def test_a_unit_with_only_systemds_own_limit_gets_no_warning(debian13_vm):
    result = debian13_vm.call("gpuexec run -m 64m -- true")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_delegated_unit_can_start_its_next_command(debian13_vm):
    first = "ExecStartPre=/usr/local/bin/gpuexec run -m 64m -- true"
    output = debian13_vm.sh(f"systemd-run -qP -u two -p Delegate=yes -p '{first}' cat /proc/self/cgroup")
    assert output == "0::/system.slice/two.service\n"


@pytest.fixture
def automounted(debian13_vm):
    """Its `data` is mounted on first use, and its `down` cannot be."""
    folder = f"/mnt/auto-{next(_numbers)}"
    debian13_vm.sh(f"""{MAKE_IMAGE}; mkdir -p /srv/data; echo hello > /srv/data/file
        systemd-mount -q --automount=yes -t none -o bind /srv/data {folder}/data
        systemd-mount -q --automount=yes -t unknown /srv/data {folder}-down
        grep -q ' {folder}/data autofs' /proc/mounts""")
    yield folder
    debian13_vm.sh(f"systemd-umount -q {folder}/data {folder}-down")


@pytest.mark.parametrize(
    ("program", "flags", "expected"),
    [
        ("crun", "-v /srv:/data -w {}", "hello writable"),
        ("runc", "-w {}", "hello writable"),
        ("crun", f"--image {IMAGE} -v {{}}:/v -w /v", "hello writable"),
        ("runc", f"--image {IMAGE} -v {{}}:/v -w /v", "hello writable"),
        ("crun", f"--image {IMAGE} -v {{}}:/v:ro -w /v", "hello"),
        ("crun", f"--image {IMAGE} -v {{}}/data:/v/data:ro -w /v", "hello"),
        ("crun", "-v /srv:/mnt/new -w {}", "hello writable"),
    ],
)
def test_an_automounted_folder(debian13_vm, automounted, program, flags, expected):
    script = "cat data/file; ! touch data/new || echo writable"
    output = debian13_vm.sh(f"""echo 'runtime.program = "{program}"' > runtime.toml
        gpuexec run --config runtime.toml {flags.format(automounted)} -- sh -c '{script}'""")
    assert output.split() == expected.split()

"""What goes wrong. Each fault undoes itself, and returns whether it struck."""

import asyncio
import errno
import fcntl
import re
import signal
from functools import partial

from support import DRIVER
from support.host import STATE

from soak.reboot import cut_power, send
from soak.site import DISK, GPUS, config_for, until

_VERSIONS = (DRIVER, "535.104.05", "560.35.03", "570.86.15")
_HUNT_SECONDS = 10
_PULL_SECONDS = 60


async def _kill_daemon(names, site, dice):
    name = dice.choice(names)
    if is_up := await until(lambda: site.daemons[name].poll() is None, _HUNT_SECONDS):
        site.daemons[name].kill()
    return is_up


def _signal_one(pattern, number, site, dice):
    """Returns its victim's PID."""
    victims = [pid for pid, line in site.host.processes().items() if re.match(pattern, line)]
    return victims and send(site, pid := dice.choice(victims), number) and pid


async def _kill(pattern, site, dice):
    return bool(await until(partial(_signal_one, pattern, signal.SIGKILL, site, dice), _HUNT_SECONDS))


async def _suspend(pattern, site, dice, asks_meanwhile=True):
    """It is resumed only once `ps` has returned, so a `ps` that waits for it hangs."""
    if pid := await until(partial(_signal_one, pattern, signal.SIGSTOP, site, dice), _HUNT_SECONDS):
        await asyncio.sleep(dice.uniform(0.5, 6))
        if asks_meanwhile:
            await site.operate("gpuexec", "ps")
        send(site, pid, signal.SIGCONT)
    return bool(pid)


async def _stall_reader(site, dice):
    site.readers_to_stall += 1
    return True


async def _stall_registry(site, dice):
    """While a pull waits for it, a task whose image is stored must run."""
    await site.operate("gpuexec", "image", "pull", site.registry_image)
    site.registry.send_signal(signal.SIGSTOP)
    began = asyncio.get_running_loop().time()
    pull = asyncio.create_task(site.call("operator", "gpuexec", "image", "pull", site.registry_image))
    await asyncio.sleep(dice.uniform(1, 3))
    command = "gpuexec", "run", "--image", site.registry_image, "--", "true"
    await site.call("operator", *command, env={"GPUEXEC_CONFIG": config_for("crun")})
    # A pull also ends, but at once, if the disk is full or the power is cut.
    if pull.done() and asyncio.get_running_loop().time() - began > _PULL_SECONDS:
        site.held_up.append("a task whose image is stored ran only once a stalled pull had given up")
    site.registry.send_signal(signal.SIGCONT)
    await pull
    return True


async def _reboot(site, dice):
    if has_tasks := await until(lambda: any(site.host.path(STATE).glob("leases/*.json")), _HUNT_SECONDS):
        cut_power(site, dice)
    return has_tasks


async def _fill_disk(site, dice):
    filler, deadline = (
        site.host.path(f"{DISK}/filler"),
        asyncio.get_running_loop().time() + dice.uniform(0.3, 2),
    )
    with open(filler, "wb", buffering=0) as file:
        # Again and again, because each task that ends frees a little.
        while asyncio.get_running_loop().time() < deadline:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC, error
            await asyncio.sleep(dice.uniform(0.02, 0.4))
    filler.unlink()
    return True


async def _drop_gpu(site, dice):
    gpu = dice.randrange(GPUS)
    await site.operate("gpuexec-sim", "lose", gpu)
    await asyncio.sleep(dice.uniform(0.5, 2))
    await site.operate("gpuexec-sim", "heal", gpu)
    await site.operate("gpuexec", "gpus", "clear")
    return True


async def _occupy_gpu(site, dice):
    """Drains a GPU until it is free, puts another's process on it, and lifts the drain. Meanwhile it holds the
    witness's lock, so a task that gets that GPU reports a clash."""
    gpu, is_free = dice.randrange(GPUS), False
    await site.operate("gpuexec", "gpus", "drain", gpu)
    with open(site.witness / f"gpu{gpu}") as lock:
        for _ in range(_HUNT_SECONDS):
            await asyncio.sleep(2)
            listed = await site.ask(0, "gpus")
            if is_free := bool(listed) and listed["gpus"][gpu]["state"] == "drained":
                break
        if is_free:
            await site.operate("gpuexec-sim", "occupy", gpu, "30g")
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await site.operate("gpuexec", "gpus", "clear", gpu)
        await asyncio.sleep(dice.uniform(2, 8))
    await site.operate("gpuexec-sim", "vacate", gpu)
    return is_free


async def _change_driver(site, dice):
    version = dice.choice([version for version in _VERSIONS if version != site.driver])
    await site.operate("gpuexec-sim", "upgrade", version)
    await asyncio.sleep(dice.uniform(0, 1))
    site.note("loading", version)
    await site.operate("gpuexec-sim", "reload")
    site.note("loaded", version)
    site.driver = version
    await site.operate("gpuexec", "driver", "gc")
    return True


# Each with its victims' command line. A supervisor's launcher and monitor are forks, so they have its line.
_VICTIMS = {
    "executor": r"\S+ \S+/gpuexec-executor ",
    "run": r"\S+ \S+/gpuexec run ",
    "own-scheduler": r"\S+ -Pm executor.scheduler.server.main ",
    "queued-task": r"\S+ -Pm executor.scheduler.pools.host.supervisor\b",
    "runtime": r"(\S*/)?(crun|runc) ",
    "init": r"\S*(catatonit|tini|init)\S* ",
    "guard": r"sh -c .* gpuexec-guard ",
}
CRASHES = {
    "agent": partial(_kill_daemon, ["a", "b"]),
    "master": partial(_kill_daemon, ["master"]),
    "scheduler": partial(_kill_daemon, ["scheduler"]),
    **{kind: partial(_kill, pattern) for kind, pattern in _VICTIMS.items()},
    "disk": _fill_disk,
    "gpu": _drop_gpu,
    "driver": _change_driver,
    "occupant": _occupy_gpu,
}
STALLS = {
    **{f"stop-{kind}": partial(_suspend, pattern) for kind, pattern in _VICTIMS.items()},
    "stop-submit": partial(_suspend, r"\S+ \S+/gpuexec submit "),
    "stop-scheduler": partial(_suspend, r"\S+ \S+/gpuexec scheduler ", asks_meanwhile=False),
    "reader": _stall_reader,
    "registry": _stall_registry,
}
FAULTS = {**CRASHES, **STALLS, "reboot": _reboot}
NEED_A_TASK = {*_VICTIMS, *STALLS, "reboot"}
# A reboot would cut the simulator's own commands short, and a driver cannot be reloaded under a process.
TAKES_TURNS_WITH = {"reboot": ("driver", "gpu"), "occupant": ("driver", "gpu")}

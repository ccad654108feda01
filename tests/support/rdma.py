"""RDMA devices for a simulated host: their nodes, and what /sys says of them. No driver is behind them."""

import shlex

# Prints a task's devices, nearest first, and then its nodes.
SEES = "echo $GPUEXEC_RDMA / $(ls /dev/infiniband 2> /dev/null)"
_VERBS_MAJOR, _FIRST_VERBS_MINOR = 231, 192
_COVER_CLASSES = (
    "from isolators.base.shadow import shadow; shadow('/sys/class', ['infiniband', 'infiniband_verbs'])"
)


def adapter(name, numa_node=0, pcie_switch=0, *, link="InfiniBand", is_beside_the_gpu=True):
    """A device under the PCIe root that the simulator gives GPUs of that `numa_node` and `pcie_switch`."""
    domain = f"{0x100 * (numa_node + 1) + pcie_switch:04x}"
    switch = f"{domain}:00:01.0/{domain}:01:00.0/{domain}:02:01.0"
    way = f"pci{domain}:00/{switch if is_beside_the_gpu else f'{domain}:00:02.0'}"
    return {"name": name, "numa_node": numa_node, "way": way, "link": link}


def add_adapters(host, *adapters):
    """Gives the host these devices, whose nodes are numbered in this order, and the management nodes."""
    host.output("python", "-c", _COVER_CLASSES)
    lines = [
        "mkdir /dev/infiniband /sys/class/infiniband /sys/class/infiniband_verbs; cd /dev/infiniband",
        "mknod -m 666 rdma_cm c 10 121; mknod -m 600 umad0 c 231 0; mknod -m 600 issm0 c 231 64",
    ]
    for number, each in enumerate(adapters):
        pci, name, node = f"0000:{0xC0 + number:02x}:00.0", each["name"], f"uverbs{number}"
        card = f"/run/rdma-devices/{each['way']}/{pci}"
        own, verbs = f"{card}/infiniband/{name}", f"{card}/infiniband_verbs/{node}"
        lines += [
            f"mkdir -p {own}/ports/1 {verbs}; mknod -m 666 {node} c {_VERBS_MAJOR} {_FIRST_VERBS_MINOR + number}",
            f"echo {each['numa_node']} > {card}/numa_node; echo {name} > {verbs}/ibdev; ln -s ../../../{pci} {own}/device",
            f"echo '4: ACTIVE' > {own}/ports/1/state; echo {each['link']} > {own}/ports/1/link_layer",
            f"ln -s {card} /sys/bus/pci/devices; ln -s {own} /sys/class/infiniband; ln -s {verbs} /sys/class/infiniband_verbs",
        ]
    host.sh("\n".join(lines))
    return host


def unplug(host, *names):
    for name in names:
        host.sh(f"echo '1: DOWN' > /sys/class/infiniband/{name}/ports/1/state")


def allowed_devices(host):
    """Returns the value of the agent's flag that `doctor` prints, as a shell would pass it on."""
    [advice] = (
        each["remedy"] for each in host.json("doctor")["findings"] if "--allowed_devices" in each["remedy"]
    )
    assert "linux/devices in its --isolation" in advice
    [value] = shlex.split(advice.partition("--allowed_devices=")[2])
    return value

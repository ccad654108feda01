"""A third party's framework, on Python 3.10: `pymesos_framework.py EXECUTOR` prints one GPU task's states."""

import json
import sys

from pymesos import MesosSchedulerDriver, Scheduler, encode_data


def scalars(**amounts):
    return [{"name": name, "type": "SCALAR", "scalar": {"value": value}} for name, value in amounts.items()]


class OneTask(Scheduler):
    launched = False

    def resourceOffers(self, driver, offers):
        if self.launched:
            return
        self.launched = True
        taskfs = {
            "container_path": "taskfs",
            "mode": "RO",
            "image": {"type": "DOCKER", "docker": {"name": "driverless"}},
        }
        task = {
            "name": "gpu",
            "task_id": {"value": "gpu"},
            "agent_id": offers[0]["agent_id"],
            "resources": scalars(cpus=0.5, mem=128, gpus=1),
            "data": encode_data(json.dumps({"command": "nvidia-smi && probe cuda"}).encode()),
            "executor": {
                "executor_id": {"value": "pymesos"},
                "command": {"value": sys.argv[1]},
                "resources": scalars(cpus=0.1, mem=128),
                "container": {"type": "MESOS", "volumes": [taskfs]},
            },
        }
        driver.launchTasks(offers[0]["id"], [task])

    def statusUpdate(self, driver, update):
        print(update["state"], flush=True)
        if update["state"] not in ("TASK_STARTING", "TASK_RUNNING"):
            driver.stop()


framework = {"user": "root", "name": "pymesos", "capabilities": [{"type": "GPU_RESOURCES"}]}
MesosSchedulerDriver(OneTask(), framework, "127.0.0.1:5050").run()

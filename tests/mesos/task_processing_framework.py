"""`task_processing_framework.py MASTER IMAGE COMMAND` runs one GPU task with Yelp's task-processing, on
Python 3.10, and prints how it ended."""

import json
import sys

from task_processing.runners.sync import Sync
from task_processing.task_processor import TaskProcessor

master, image, command = sys.argv[1:]
processor = TaskProcessor()
processor.load_plugin(provider_module="task_processing.plugins.mesos")
settings = {"mesos_address": master, "role": "*", "initial_decline_delay": 0}
runner = Sync(processor.executor_from_config(provider="mesos_task", provider_config=settings))
task = runner.TASK_CONFIG_INTERFACE(containerizer="MESOS", image=image, cmd=command, gpus=1, cpus=1, mem=256)
end = runner.run(task)
runner.stop()
print(json.dumps({"id": task.task_id, "success": end.success, "message": end.raw.get("message")}))

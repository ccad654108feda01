"""The least that a Python executor can be: the standard library, and no container."""

import base64
import http.client
import json
import os
import subprocess
import time
import uuid

IDS = {key.lower(): {"value": os.environ[f"MESOS_{key}"]} for key in ("FRAMEWORK_ID", "EXECUTOR_ID")}


def call(kind, body):
    connection = http.client.HTTPConnection(os.environ["MESOS_AGENT_ENDPOINT"])
    message = json.dumps({"type": kind, kind.lower(): body, **IDS})
    connection.request("POST", "/api/v1/executor", message, {"Content-Type": "application/json"})
    return connection.getresponse()


def update(task, state):
    mark = base64.b64encode(uuid.uuid4().bytes).decode()
    status = {"task_id": task["task_id"], "state": state, "source": "SOURCE_EXECUTOR", "uuid": mark}
    call("UPDATE", {"status": status | {"timestamp": time.time()}})
    return mark


def main():
    stream, last = call("SUBSCRIBE", {}), None
    while length := stream.readline():
        event = json.loads(stream.read(int(length)))
        if event["type"] == "LAUNCH":
            task = event["launch"]["task"]
            process = subprocess.Popen(json.loads(base64.b64decode(task["data"]))["command"])
            update(task, "TASK_RUNNING")
            last = update(task, "TASK_FAILED" if process.wait() else "TASK_FINISHED")
        elif event["type"] == "ACKNOWLEDGED" and event["acknowledged"]["uuid"] == last:
            return


main()

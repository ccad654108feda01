"""A job's keys, with one file for each concern. Each file has its keys, their checks and what they imply.

Users write the keys side by side, and the code reads them so, as in `job.memory`. A Struct can have only one
base with fields, so each file's class extends that of the file before it, and `Job` extends the last:

    program       the image, command and variables, and the files, code and checkpoints
    container     mounts, devices, the user, privileges and the network
    resources     GPUs and limits
    supervision   processes, logs, stopping, health and announcing
    scheduling    instances, parameters and placement

To add a key, give it a field with a default in its concern's class, and check it in one of that class's
`_check_` methods, which `Job.__post_init__` calls by name. Its flag goes in job/flags.py, and its row in
docs/reference.md. Every launch imports all of these files, which is why there are few.
"""

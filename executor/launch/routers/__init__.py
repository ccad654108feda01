"""The routers: programs that connect a task's own network to the host's.

A router makes ordinary connections on the task's behalf, so it needs no root, bridge or firewall rule, and
leaves nothing on the host. Each has a file that fits `contract.py`, and `choice.py` lists them.
"""

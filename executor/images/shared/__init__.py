"""The shared store: a folder that all hosts mount, where each image is kept once, as squashfs.

The store can hang, so only children touch it. `access.py` is a launch's side, and `collect.py` a command's.
"""

"""Keeps unpacked layers in the state folder, and removes those that are no longer needed."""

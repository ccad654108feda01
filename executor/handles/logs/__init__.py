"""Reads what tasks have printed."""

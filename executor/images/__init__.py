"""Turns an image reference into read-only layers."""

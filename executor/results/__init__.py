"""Keeps, lists and copies the files that a task has made, until its user has them."""

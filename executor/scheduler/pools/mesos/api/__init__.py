"""Speaks Mesos's v1 API to masters and agents. Every call here blocks."""

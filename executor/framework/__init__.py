"""The scheduler side: takes an offer and launches the executor."""

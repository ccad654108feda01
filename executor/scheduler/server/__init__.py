"""The scheduler's process: one thread that decides, and further threads that serve each caller."""

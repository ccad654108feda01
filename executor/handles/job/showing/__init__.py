"""Shows a submitted job to its user: its output, its changes and its table."""

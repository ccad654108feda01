"""What watches a running task, and cleans up after it."""

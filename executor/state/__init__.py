"""What the state folder knows of tasks. Storage only: cleanup.py acts on it."""

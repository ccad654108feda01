"""Makes a container out of Edits."""

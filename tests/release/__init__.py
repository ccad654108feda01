"""What the release, commit 1c992cc, promised. Later versions may add to it, but not take from it."""

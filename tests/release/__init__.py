"""What each release promised, and what it stored. Later versions may add to that, but not take from it."""

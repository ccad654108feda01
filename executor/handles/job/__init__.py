"""A submitted job, reached through its record, its master and its agents."""

"""What a command needs to reach a scheduler, follow a job, and read or fetch its files."""

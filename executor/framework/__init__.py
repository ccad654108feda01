"""The scheduler side: places a job's instances on offers, and follows them to their ends."""

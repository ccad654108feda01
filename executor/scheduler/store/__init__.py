"""What the scheduler keeps: its jobs, their journals, their secrets and their code."""

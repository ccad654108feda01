"""What a task has made, from the moment that it is written until its user has it."""

"""A job: what a user asks to have run, and the request that a front end makes of it."""

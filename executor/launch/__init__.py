"""The launcher: a child of the supervisor that turns a request into a started container."""

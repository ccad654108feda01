"""A task of this host, reached through the state folder and its supervisor's socket."""

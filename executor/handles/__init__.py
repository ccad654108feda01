"""A task of this host or a submitted job, behind one protocol, for the commands and the observer."""

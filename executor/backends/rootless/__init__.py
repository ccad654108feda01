"""The backend for a user who is not root: crun or runc, inside a user namespace."""

"""The docker backend. Only `leftovers` is imported outside a child, and it does not import the SDK."""

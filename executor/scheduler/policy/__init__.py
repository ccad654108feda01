"""Decides which job goes next, where, and what becomes of one that ends. Nothing here does I/O."""

"""Packs the executor for agents that have nothing installed: as an image, or as one file."""

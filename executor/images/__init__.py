"""Turns an image reference into read-only layers. The way in is `resolve.resolve_image`."""

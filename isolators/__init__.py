"""What a container may see and use. Isolators describe; a runtime acts."""

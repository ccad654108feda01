"""$GPUEXEC_RESUME: `choice` picks the folder, `folders` reaches it, and `hold` keeps other tasks out."""

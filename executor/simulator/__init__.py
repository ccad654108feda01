"""A throwaway GPU host. Nothing else in gpuexec knows that it exists."""

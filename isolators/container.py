"""The first release's name for contract.py, which plugins import."""

from isolators.contract import ContainerConfig, Isolator, Settings

__all__ = ["ContainerConfig", "Isolator", "Settings"]

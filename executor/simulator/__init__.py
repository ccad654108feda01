"""A throwaway host with simulated GPUs. The code that launches tasks does not know that it exists."""

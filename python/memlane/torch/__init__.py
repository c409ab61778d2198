"""memlane for PyTorch."""

"""Runs a library's own loader on tensors that stay in their files."""

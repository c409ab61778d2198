"""Lets the libraries' own savers write an offloaded model, a tensor at a time."""

"""Brings only those rows of a table to the device that an operation takes."""

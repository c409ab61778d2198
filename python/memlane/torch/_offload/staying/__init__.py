"""Keeps some weights on the device as ordinary tensors, which cost a pass nothing."""

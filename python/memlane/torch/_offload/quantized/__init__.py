"""Offloads quantized weights as they are stored, for any quantizer.

A quantized module keeps its classes and its state, and each plain tensor within them becomes a
stand-in. For the length of its `forward`, the module is lent ordinary tensors in their places.
"""

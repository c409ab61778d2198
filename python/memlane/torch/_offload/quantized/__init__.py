"""Offloads quantized weights as they are stored, for any quantizer.

A quantized module keeps its classes and its state, and each plain tensor within them becomes a
stand-in. While the module's `forward` runs, ordinary tensors are lent to it in place of those.
"""

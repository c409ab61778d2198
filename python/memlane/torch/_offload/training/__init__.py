"""Keeps what training adds to a model in a store: gradients, optimizer state and activations."""

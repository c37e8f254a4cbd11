"""Weights, adapters, and the one decoder that runs every family."""

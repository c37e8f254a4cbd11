"""Streaming input: a conversation that is encoded and prefilled as it arrives."""

"""Turning answers into sound, with a family's speaker."""

"""Scheduling, caches, memory and sampling: everything between a `Prompt` and its outputs."""

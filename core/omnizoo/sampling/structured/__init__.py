"""Answers that follow a grammar: JSON, patterns, choices and calls to tools."""

"""The OpenAI-compatible server. Only `settings` may be imported without the `serve` extra."""

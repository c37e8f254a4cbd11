"""vLLM's names for what `omnizoo.media` does."""

"""Messages or text, and media, as token ids, spans, positions and cache keys."""

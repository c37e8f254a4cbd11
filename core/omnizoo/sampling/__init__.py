"""From logits to text: choosing tokens, holding them to a grammar, and ending completions."""

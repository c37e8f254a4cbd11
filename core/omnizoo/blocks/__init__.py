"""The kinds of block that a decoder is a list of. Each file states all that the core knows of one kind."""

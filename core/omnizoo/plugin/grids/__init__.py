"""Pictures and video of any resolution, as grids of tokens with a position for each row and column."""

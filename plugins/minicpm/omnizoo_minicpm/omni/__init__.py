"""What only MiniCPM-o does: listening as things happen, and speaking."""

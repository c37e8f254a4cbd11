"""MiniCPM-V 4.6: the same slices, but merged patches in place of a resampler, and a decoder with delta nets."""

"""What reads each format of file. It runs in worker processes, so nothing here may import torch."""

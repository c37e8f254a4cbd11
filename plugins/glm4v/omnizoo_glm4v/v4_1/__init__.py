"""GLM-4.1V and its successors, GLM-4.6V-Flash and GLM-OCR: pictures and video at their own resolution."""

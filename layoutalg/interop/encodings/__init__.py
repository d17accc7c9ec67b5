"""Triton's layouts, which it calls encodings: what each one's parameters mean, and how they are spelt."""

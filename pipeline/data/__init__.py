"""Layer 1: keys, chunks, schemas and the memory that samples are stored in."""

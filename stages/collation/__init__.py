"""Collation: stacking samples into batches."""

"""Listing and downloading URLs."""

"""Listing and opening local and remote files."""

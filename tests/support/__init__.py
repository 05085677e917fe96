"""Shared test helpers. Worker processes import `samples`, so that module depends only on numpy."""

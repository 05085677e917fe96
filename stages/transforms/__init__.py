"""Stages that follow a source."""

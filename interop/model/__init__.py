"""Turns descriptions into modules."""

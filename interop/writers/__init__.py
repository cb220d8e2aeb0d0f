"""Writes descriptions in other frameworks' formats, and runs what was written in them."""

"""The loops that run a cell over a sequence."""

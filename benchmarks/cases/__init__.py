"""One suite a module; each has a function `cases()` that yields `Case` objects."""

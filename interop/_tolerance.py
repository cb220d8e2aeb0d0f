"""The default bound on differences. The command line reads it without importing NumPy."""

TOLERANCE = 1e-4  # Rounding in float32 stays well below this, and a wrong equation well above.

# Collecting a helper without TensorFlow would leave it half imported, and its users would fail
# where they should skip.
collect_ignore = ["_cells.py", "_writing.py"]

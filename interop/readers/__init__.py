"""One reader per format. Each turns a file or an object into a description, and builds no modules.

A reader of files has `recognises(path)`, which looks at a few bytes and imports nothing heavy, and
`read(path, hints)`, which asks `hints` for whatever the file leaves open.
"""

"""One reader for each format: a file or an object in, a description out."""

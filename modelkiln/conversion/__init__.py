"""Conversion as a plain library: files and options in, artifacts and a report out. `pipeline` has the stages."""

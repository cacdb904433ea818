"""The data that crosses a boundary: HTTP, the database or the pipe to a conversion process."""

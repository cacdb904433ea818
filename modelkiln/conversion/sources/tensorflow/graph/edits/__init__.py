"""The changes that turn a graph into the frozen inference graph that is exported."""

"""Read and edit a graph as a protocol buffer: many old graphs cannot be imported until they are edited."""

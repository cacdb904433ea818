"""Find a graph's inputs, outputs, switches, dropout and batch norm. It changes only copies of its own."""

"""Turn the variables that a graph writes at inference into inputs and outputs."""

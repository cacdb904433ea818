"""Changes to the exporter's copy of a graph. The original gets none of them."""

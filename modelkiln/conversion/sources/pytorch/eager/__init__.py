"""A `torch.nn.Module` as a source. It runs as Python for the reference, and is recorded for the export."""

"""Read a TorchScript or torch.export graph as one kind of dataflow, and find what matters in it."""

"""From a PyTorch module to a graph, and the guards under which that graph is the truth."""

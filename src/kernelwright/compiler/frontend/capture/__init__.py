"""From a live module to graphs: of the whole of it, or of the parts that can be captured."""

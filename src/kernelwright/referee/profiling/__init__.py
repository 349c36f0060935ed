"""Where a module's time goes, and NVIDIA's tools."""

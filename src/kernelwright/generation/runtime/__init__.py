"""What is copied into a result. The package reads these files and never imports them."""

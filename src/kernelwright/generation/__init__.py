"""Text generation: a model's steps on a static cache, and the loop that runs them."""

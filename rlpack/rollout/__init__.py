"""Generation: the engine protocol, its engines, and how weights reach them."""

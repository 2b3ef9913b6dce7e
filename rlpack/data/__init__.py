"""Tables, prompts and rewards: all that a run reads from its user."""

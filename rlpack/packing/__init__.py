"""Index maps, alignment and planning. Needs torch and numpy only."""

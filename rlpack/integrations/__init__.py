"""rlpack inside other trainers."""

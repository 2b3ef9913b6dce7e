"""Megatron models that score packed batches, their optimizer, and their weights."""

"""A model's fp32 weights and its optimizer's moments on disk, for any parallel layout to load.

Each rank writes the ranges that it updates, as they lie in its memory, with no collective:

    rank_R.json             where each range belongs, and a checksum of each file
    rank_R_K.safetensors    the ranges
    scaling_R.safetensors   the history of delayed FP8 scaling, if there is one

A reader puts them together as whole tensors under Hugging Face names. Nothing is a pickle.
`saving` and `loading` need Megatron, and `opening` does not.
"""

"""What a layer has in place of plain attention: a gated delta net, gated or latent attention.

Megatron's own modules for these need Transformer Engine or flash-linear-attention, and differ
between its versions. So a model that rlpack builds has the modules here, whose weights lie as a
checkpoint stores them. `stock` lets a caller's model share prefixes with Megatron's.
"""

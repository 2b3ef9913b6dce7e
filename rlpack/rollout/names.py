"""The values of `rollout.engine`, the default first. Only a worker that runs one imports it."""

ENGINES = {
    "transformers": "rlpack.rollout.transformers:TransformersEngine",
    "sglang": "rlpack.rollout.sglang:SglangEngine",
}
KEY_VARIABLE = "RLPACK_SGLANG_KEY"
"""The environment variable with the key of the servers in `rollout.servers`."""

"""The values of `rollout.engine`, the default first. Only a worker that runs one imports it."""

ENGINES = {"transformers": "rlpack.rollout.transformers:TransformersEngine"}

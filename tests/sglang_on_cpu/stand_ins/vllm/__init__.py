"""On a CPU SGLang imports one name from vLLM, which has no wheel for it, and never calls it."""

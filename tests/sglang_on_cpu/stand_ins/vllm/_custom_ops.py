def rotary_embedding(*args):
    raise NotImplementedError("SGLang was expected to use its own torch code")

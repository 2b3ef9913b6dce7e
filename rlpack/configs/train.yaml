# Later entries win. Every key and its default is in rlpack/trainer/schema.py.
defaults:
  - schema
  - algorithm: ppo
  - optional preset: null
  - your_file  # what --config names
  - _self_

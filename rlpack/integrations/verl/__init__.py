"""rlpack in verl. Importing this changes nothing; `enable()`, or importing `.on`, does."""

from rlpack.integrations.verl.packers import (
    postprocess_bshd,
    postprocess_bshd_engine,
    postprocess_packed_seqs,
    postprocess_thd_engine,
    preprocess_bshd,
    preprocess_bshd_engine,
    preprocess_packed_seqs,
    preprocess_thd_engine,
)
from rlpack.integrations.verl.switch import disable, enable

__all__ = [
    "disable",
    "enable",
    "postprocess_bshd",
    "postprocess_bshd_engine",
    "postprocess_packed_seqs",
    "postprocess_thd_engine",
    "preprocess_bshd",
    "preprocess_bshd_engine",
    "preprocess_packed_seqs",
    "preprocess_thd_engine",
]

"""Every workaround for megatron-core, each with the versions that need it.

| Module      | Works around                                                       | Versions |
|-------------|--------------------------------------------------------------------|----------|
| `cpu`       | Megatron names CUDA throughout                                     | all      |
| `model`     | Gaps in a model that is built without initial weights              | all      |
| `routers`   | A name that is missing without Transformer Engine; padding masks   | see each |
| `head`      | No way to replace the LM head for one call                         | see each |
| `optimizer` | No public access to a rank's moments; DDP's hold on `.grad`        | all      |

These lean on Megatron's private names. That is why other versions are refused, and not tried.
"""

from megatron.core import __version__

from rlpack.errors import VersionError

OLDEST = (0, 16)
NEWEST = (0, 21)


def check_version(version: str) -> tuple[int, int]:
    """The major and minor number of a megatron-core version that rlpack accepts.

    Raises:
        VersionError: rlpack has not been tested on it.
    """
    major, minor = (int(number) for number in version.split(".")[:2])
    if not OLDEST <= (major, minor) <= NEWEST:
        raise VersionError(
            f"rlpack runs on megatron-core {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, "
            f"but {version} is installed"
        )
    return major, minor


VERSION = check_version(__version__)

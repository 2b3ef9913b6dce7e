"""Like `.on`, but an update computes the samples that have no advantage too."""

from rlpack.integrations.verl.switch import enable

enable(skip_samples=False)

"""Importing this turns rlpack on: `actor_rollout_ref.model.external_lib=rlpack.integrations.verl.on`."""

from rlpack.integrations.verl.switch import enable

enable()

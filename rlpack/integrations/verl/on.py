"""Importing this turns rlpack on. Name it as verl's `actor_rollout_ref.model.external_lib`."""

from rlpack.integrations.verl.switch import enable

enable()

"""What verl needs to run on a CPU. None of it is rlpack's integration, which it serves to test."""

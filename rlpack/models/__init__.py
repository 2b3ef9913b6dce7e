"""What rlpack knows about models: their families, and what each layer can share."""

"""NetworkPolicy: keeps each of ours in force for as long as pods depend on it."""

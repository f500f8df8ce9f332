"""What a user can ask for, from flags or variables. It imports no library."""

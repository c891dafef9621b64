"""How the default method compares with the classical ones."""

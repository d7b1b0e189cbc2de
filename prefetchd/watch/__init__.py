"""Which version of which table is wanted."""

"""Independence and structure, as plain functions on networkx graphs."""

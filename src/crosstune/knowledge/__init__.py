"""The knowledge base: the one that ships, and the user's own."""

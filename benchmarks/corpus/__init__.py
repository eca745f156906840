"""The CPU corpus, and the knowledge base that is trained on it."""

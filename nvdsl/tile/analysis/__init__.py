"""What the passes ask about a traced kernel. Nothing here changes a tile op."""

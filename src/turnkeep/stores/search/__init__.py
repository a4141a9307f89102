"""Search, filters and sorting over a store's summaries."""

"""Models that are served by AWS, Google Cloud or Azure, with credentials from their libraries."""

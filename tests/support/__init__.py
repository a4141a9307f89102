"""Real parts that tests set up and share."""

"""A conversation's journal as a tree of turns, model calls, tools, reviews and delegates."""

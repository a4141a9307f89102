"""The providers' hosted web search: its request fields, and its parts of a response."""

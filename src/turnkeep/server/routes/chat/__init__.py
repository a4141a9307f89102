"""Chat front ends: the logic that AG-UI and the AI SDK share, and an encoder for each protocol."""

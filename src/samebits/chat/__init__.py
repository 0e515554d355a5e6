"""Text and messages to tokens, and tokens back to text."""

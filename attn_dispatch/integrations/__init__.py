"""Other libraries' attention, sent through `attention()`."""

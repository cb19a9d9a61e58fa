"""Commands for those who work on attn-dispatch. They are not installed."""

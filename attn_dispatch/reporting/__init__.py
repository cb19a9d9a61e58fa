"""What a program's attention calls were, and what served them."""

"""The other libraries' attention. Each builder sets one up at its best, or says why it cannot."""

"""The kinds that users add with a Karta definition."""

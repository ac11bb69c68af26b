"""Checks that costly requests hold up no other user, no agent and no lease."""

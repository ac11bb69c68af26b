"""Records where children go, and builds the objects that their clusters are sent."""

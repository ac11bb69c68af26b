"""What the controller knows about the fleet, kept in memory and up to date."""

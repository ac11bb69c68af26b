"""All of the hub's I/O: api, controller, gateway, aggregator and their store."""

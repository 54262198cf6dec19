"""What caching costs and saves: at the hosted providers, and on the fleet."""

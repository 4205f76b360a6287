"""acclimate on Ray Serve: gateways that route by stream, and replicas that run the service."""

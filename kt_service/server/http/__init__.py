"""What every route needs of HTTP: keys, origins, connections, bodies and streams."""

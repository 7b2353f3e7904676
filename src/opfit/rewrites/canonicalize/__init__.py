"""One form for each computation, whatever the exporter."""

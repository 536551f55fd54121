"""Back ends: one for each place that the server offers."""

"""Plans, the optimiser and fused groups. Nothing here knows of memory or sessions."""

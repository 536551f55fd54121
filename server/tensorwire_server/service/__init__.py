"""Users, leases, limits across users, and starting and watching workers. Nothing here holds an array."""

"""Reading from servers that speak HTTP: connections, redirects, and what a response means."""

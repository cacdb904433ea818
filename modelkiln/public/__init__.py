"""What `import modelkiln` offers: a conversion in one call, and a client for the service."""

"""Put the preparation of pictures into a validated model, so that it takes them as they are decoded."""

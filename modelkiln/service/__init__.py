"""What the API and the workers share: settings, the database, file storage and the broker."""

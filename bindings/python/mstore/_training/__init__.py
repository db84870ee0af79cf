"""What the integrations with training libraries share."""

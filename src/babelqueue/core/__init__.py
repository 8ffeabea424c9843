"""What publishing, the worker and the transports share."""

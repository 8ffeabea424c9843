"""The state store: small records that all of an app's processes share."""

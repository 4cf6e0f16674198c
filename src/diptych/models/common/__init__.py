"""Networks and request handling that several model families share."""

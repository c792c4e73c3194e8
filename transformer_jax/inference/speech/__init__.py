"""The steps from a recording to its transcript, which `Transcriber` combines."""

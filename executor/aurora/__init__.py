"""Aurora's payloads and Thermos's flags."""

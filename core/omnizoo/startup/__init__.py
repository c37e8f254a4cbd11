"""All that is settled before the first request: the configuration, the memory plan and the profile run."""
